groups:
  - name: transom
    rules:
      # A job with no ready pod may have no targets, and so no `up` to be 0. One seen in the last hour is named; after
      # that, the alert stays only if no job is left at all.
      - alert: TransomDown
        expr: |
          (
            max by (namespace, job) (max_over_time(up{job=~".*transom.*"}[1h]))
            unless max by (namespace, job) (up{job=~".*transom.*"}) == 1
          )
          or absent_over_time(up{job=~".*transom.*"}[1h])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ or $labels.job "Transom" }} answers.

      # The port is closed while a model loads, so one replica gets longer.
      - alert: TransomReplicaDown
        expr: up{job=~".*transom.*"} == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not answered for 30 minutes."

      - alert: TransomRestarting
        expr: changes(transom_engine_process_start_time_seconds[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting. Check its log and its memory limit."

      - alert: TransomErrors
        expr: |
          sum by (namespace, job) (rate(transom_requests_total{outcome="error"}[5m]))
            / sum by (namespace, job) (rate(transom_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.job }} fail."

      - alert: TransomRejecting
        expr: |
          sum by (namespace, job) (rate(transom_requests_total{outcome="rejected"}[5m]))
            / sum by (namespace, job) (rate(transom_requests_total[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} refuses {{ $value | humanizePercentage }} of requests. transom_refusals_total has the reasons."

      - alert: TransomQueueing
        expr: transom_requests_waiting > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The queue of {{ $labels.instance }} has not emptied for 10 minutes. Add replicas.

      - alert: TransomPreempting
        expr: rate(transom_preemptions_total[5m]) * 60 > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps running out of cache. Enlarge it, or lower --max-num-seqs."

      - alert: TransomSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (namespace, job, le) (rate(transom_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of sequences on {{ $labels.job }} wait more than 10 seconds for a first token.
