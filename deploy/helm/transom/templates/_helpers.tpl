{{/* Always holds "transom", by which the alert rules find the job, and leaves room for a suffix. */}}
{{- define "transom.name" -}}
{{- $release := .Release.Name | trunc 45 | trimSuffix "-" -}}
{{- if contains "transom" $release }}{{ $release }}{{ else }}{{ $release }}-transom{{ end -}}
{{- end }}

{{/* These two take a list: the root context and the component. */}}
{{- define "transom.selector" -}}
app.kubernetes.io/name: transom
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "transom.labels" -}}
{{ include "transom.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "transom.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end }}

{{/* The grace period includes preStop. The last 5 seconds are for ending what is left with an error. */}}
{{- define "transom.gracePeriod" -}}
{{ add .Values.drain.delaySeconds .Values.drain.timeoutSeconds 5 }}
{{- end }}
