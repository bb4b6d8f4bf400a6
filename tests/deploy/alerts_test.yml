# Each alert has a series that must fire it and one that must not.
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - name: down
    interval: 1m
    input_series:
      - {series: 'up{job="transom", instance="a"}', values: 1x4 0x40}
      - {series: 'up{job="transom", instance="b"}', values: 1x9 0x4 1x30}
      - {series: 'up{job="other", instance="c"}', values: 0x45}
    alert_rule_test:
      - {alertname: TransomDown, eval_time: 11m}
      - alertname: TransomDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, job: transom}
            exp_annotations: {summary: No replica of transom answers.}
      - {alertname: TransomDown, eval_time: 20m}
      - {alertname: TransomReplicaDown, eval_time: 30m}
      - alertname: TransomReplicaDown
        eval_time: 36m
        exp_alerts:
          - exp_labels: {severity: warning, job: transom, instance: a}
            exp_annotations: {summary: a has not answered for 30 minutes.}

  - name: never a target
    interval: 1m
    input_series:
      - {series: 'up{job="other", instance="c"}', values: 1x5}
    alert_rule_test:
      - alertname: TransomDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No replica of Transom answers.}

  - name: one release of two loses its targets
    interval: 1m
    input_series:
      - {series: 'up{namespace="a", job="transom", instance="a"}', values: 1x4 stale}
      - {series: 'up{namespace="b", job="transom", instance="b"}', values: 1x70}
    alert_rule_test:
      - {alertname: TransomDown, eval_time: 6m}
      - alertname: TransomDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a, job: transom}
            exp_annotations: {summary: No replica of transom answers.}
      - {alertname: TransomDown, eval_time: 70m}

  - name: restarts
    interval: 1m
    input_series:
      - {series: 'transom_engine_process_start_time_seconds{instance="a"}', values: 1x4 2x4 3x4 4x4}
      - {series: 'transom_engine_process_start_time_seconds{instance="b"}', values: 1x4 2x4 3x9}
    alert_rule_test:
      - alertname: TransomRestarting
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a keeps restarting. Check its log and its memory limit.}

  - name: outcomes
    interval: 1m
    input_series:
      - {series: 'transom_requests_total{job="bad", outcome="stop"}', values: 0+60x20}
      - {series: 'transom_requests_total{job="bad", outcome="error"}', values: 0+10x20}
      - {series: 'transom_requests_total{job="bad", outcome="rejected"}', values: 0+30x20}
      - {series: 'transom_requests_total{job="good", outcome="stop"}', values: 0+50x20}
      - {series: 'transom_requests_total{job="good", outcome="aborted"}', values: 0+26x20}
      - {series: 'transom_requests_total{job="good", outcome="error"}', values: 0+4x20}
      - {series: 'transom_requests_total{job="good", outcome="rejected"}', values: 0+20x20}
      - {series: 'transom_requests_total{job="idle", outcome="error"}', values: 7x20}
    alert_rule_test:
      - {alertname: TransomErrors, eval_time: 4m}
      - alertname: TransomErrors
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: bad}
            exp_annotations: {summary: 10% of requests to bad fail.}
      - {alertname: TransomRejecting, eval_time: 9m}
      - alertname: TransomRejecting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad}
            exp_annotations: {summary: "bad refuses 30% of requests. transom_refusals_total has the reasons."}

  - name: pressure
    interval: 1m
    input_series:
      - {series: 'transom_requests_waiting{instance="a"}', values: 3x20}
      - {series: 'transom_requests_waiting{instance="b"}', values: 90x7 0 90x12}
      - {series: 'transom_preemptions_total{instance="a"}', values: 0+2x20}
      - {series: 'transom_preemptions_total{instance="b"}', values: 0x5 100x15}
    alert_rule_test:
      - alertname: TransomQueueing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: The queue of a has not emptied for 10 minutes. Add replicas.}
      - {alertname: TransomPreempting, eval_time: 8m}
      - alertname: TransomPreempting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a keeps running out of cache. Enlarge it, or lower --max-num-seqs."}

  - name: latency
    interval: 1m
    input_series:
      - {series: 'transom_time_to_first_token_seconds_bucket{job="slow", le="10.0"}', values: 0+90x20}
      - {series: 'transom_time_to_first_token_seconds_bucket{job="slow", le="20.0"}', values: 0+100x20}
      - {series: 'transom_time_to_first_token_seconds_bucket{job="slow", le="+Inf"}', values: 0+100x20}
      - {series: 'transom_time_to_first_token_seconds_bucket{job="fast", le="10.0"}', values: 0+97x20}
      - {series: 'transom_time_to_first_token_seconds_bucket{job="fast", le="20.0"}', values: 0+100x20}
      - {series: 'transom_time_to_first_token_seconds_bucket{job="fast", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {alertname: TransomSlowFirstToken, eval_time: 9m}
      - alertname: TransomSlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: slow}
            exp_annotations: {summary: Over 5% of sequences on slow wait more than 10 seconds for a first token.}
