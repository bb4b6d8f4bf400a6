{{- if .Values.keda.enabled }}
{{- $name := include "transom.name" . }}
{{- if lt (int .Values.keda.minReplicas) 1 }}
{{- fail "keda.minReplicas must be at least 1: the queue is inside the replicas." }}
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels: {{- include "transom.labels" (list . "server") | nindent 4 }}
spec:
  scaleTargetRef:
    name: {{ $name }}
  minReplicaCount: {{ .Values.keda.minReplicas }}
  maxReplicaCount: {{ .Values.keda.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A new replica takes minutes to load, and the queue stays long meanwhile.
        scaleUp:
          policies:
            - {type: Pods, value: 2, periodSeconds: 120}
        # A replica that goes takes its cached prefixes with it.
        scaleDown:
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 300}
  triggers:
    {{- range $state, $target := .Values.keda.perReplica }}
    - type: prometheus
      name: {{ $state }}
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "Set keda.prometheusUrl to the Prometheus that scrapes the replicas." $.Values.keda.prometheusUrl | quote }}
        query: sum(avg_over_time(transom_requests_{{ $state }}{namespace="{{ $.Release.Namespace }}", job="{{ $name }}-replicas"}[1m]))
        threshold: {{ $target | quote }}
        # No data must not read as no load.
        ignoreNullValues: "false"
    {{- end }}
{{- end }}
