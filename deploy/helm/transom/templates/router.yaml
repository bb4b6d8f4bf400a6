{{- if .Values.router.enabled }}
{{- $name := printf "%s-router" (include "transom.name" .) }}
{{- $labels := include "transom.labels" (list . "router") }}
{{- if or .Values.router.args (contains "vllm-router" .Values.router.image) }}
{{- fail "The router is now HAProxy: remove router.args and any vllm-router image, and upgrade without --reuse-values." }}
{{- end }}
{{- if gt (.Values.keda.enabled | ternary .Values.keda.maxReplicas .Values.replicas | int) (int .Values.router.maxReplicas) }}
{{- fail "Raise router.maxReplicas: the router would leave some replicas idle." }}
{{- end }}
{{- $config := include "transom.haproxy" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  # A router keeps what it sent where in its own memory, so a second one would split chats.
  replicas: 1
  selector:
    matchLabels: {{- include "transom.selector" (list . "router") | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        # HAProxy reads its configuration only when it starts.
        checksum/config: {{ sha256sum $config }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ include "transom.gracePeriod" . }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: router
          image: {{ .Values.router.image | quote }}
          command: [haproxy, -db, -f, /etc/haproxy/haproxy.cfg]
          env:
            - name: LISTEN
              value: ":8000"
          ports:
            - {name: http, containerPort: 8000}
          # Ready once it has a healthy replica.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ .Values.drain.delaySeconds | quote }}]
          resources: {{- toYaml .Values.router.resources | nindent 12 }}
          securityContext: {{- include "transom.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/haproxy, readOnly: true}
      volumes:
        - name: config
          configMap:
            name: {{ $name }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
data:
  haproxy.cfg: | {{- $config | nindent 4 }}
---
# The router finds replicas by this name. It lists those that are still loading too: DNS answers are cached, so in a
# rollout the old replica could otherwise be gone before the router hears of the new one.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "transom.name" . }}-discovery
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "transom.selector" (list . "server") | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
{{- end }}
