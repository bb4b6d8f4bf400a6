{{- $data := dict }}
{{- range list .Values.hubToken .Values.apiKey }}
{{- if and .value (not .existingSecret) }}{{ $_ := set $data .key (b64enc .value) }}{{ end }}
{{- end }}
{{- if $data }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "transom.name" . }}
  labels: {{- include "transom.labels" (list . "server") | nindent 4 }}
data: {{- toYaml $data | nindent 2 }}
{{- end }}
