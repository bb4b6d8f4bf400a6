{{- $front := .Values.router.enabled | ternary "router" "server" }}
# For clients.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "transom.name" . }}
  labels: {{- include "transom.labels" (list . "api") | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "transom.selector" (list . $front) | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
# For Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "transom.name" . }}-replicas
  labels: {{- include "transom.labels" (list . "server") | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "transom.selector" (list . "server") | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
