{{- $name := include "transom.name" . }}
{{- range .Values.args }}
{{- if regexMatch "^--(host|port|api-key|shutdown-timeout)(=|$)" (toString .) }}
{{- fail (printf "The chart sets %s: see service.port, apiKey and drain." (toString . | splitList "=" | first)) }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "transom.labels" (list . "server") | nindent 4 }}
spec:
  {{- if not .Values.keda.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy: {{- toYaml .Values.strategy | nindent 4 }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  selector:
    matchLabels: {{- include "transom.selector" (list . "server") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "transom.labels" (list . "server") | nindent 8 }}
      annotations:
        # A changed secret restarts the pods.
        checksum/secret: {{ include (print .Template.BasePath "/secret.yaml") . | sha256sum }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      # A Service named transom would set TRANSOM_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ include "transom.gracePeriod" . }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $key := list "imagePullSecrets" "runtimeClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with index $.Values $key }}{{ dict $key . | toYaml | nindent 6 }}{{ end }}
      {{- end }}
      containers:
        - name: transom
          image: {{ required "Set image to one built from the Dockerfile and pushed to your registry." .Values.image | quote }}
          args:
            - {{ .Values.model | quote }}
            - --shutdown-timeout={{ .Values.drain.timeoutSeconds }}
            {{- range .Values.args }}
            - {{ kindIs "float64" . | ternary (toJson .) (toString .) | quote }}
            {{- end }}
          env:
            {{- range $variable, $secret := dict "HF_TOKEN" .Values.hubToken "TRANSOM_API_KEY" .Values.apiKey }}
            {{- if or $secret.existingSecret $secret.value }}
            - name: {{ $variable }}
              valueFrom:
                secretKeyRef:
                  name: {{ $secret.existingSecret | default $name }}
                  key: {{ $secret.key }}
            {{- end }}
            {{- end }}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: http, containerPort: 8000}
          # The port refuses connections until the model is loaded.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add .Values.startupSeconds 4) 5 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # The server exits by itself when its engine hangs, so this is for the HTTP process. It outlasts a drain,
          # during which /health is 503.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: {{ add (div .Values.drain.timeoutSeconds 10) 3 }}
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ .Values.drain.delaySeconds | quote }}]
          {{- $resources := deepCopy .Values.resources }}
          {{- if .Values.gpu }}
          {{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" 1)) }}
          {{- end }}
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext: {{- include "transom.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: cache
          {{- if .Values.cache.existingClaim }}
          persistentVolumeClaim:
            claimName: {{ .Values.cache.existingClaim }}
          {{- else }}
          emptyDir:
            sizeLimit: {{ .Values.cache.sizeLimit }}
          {{- end }}
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: {{ .Values.sharedMemory }}
        - name: tmp
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "transom.labels" (list . "server") | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "transom.selector" (list . "server") | nindent 6 }}
