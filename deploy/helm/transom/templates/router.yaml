{{- if .Values.router.enabled }}
{{- $name := printf "%s-router" (include "transom.name" .) }}
{{- $labels := include "transom.labels" (list . "router") }}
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
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ include "transom.gracePeriod" . }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: router
          image: {{ .Values.router.image | quote }}
          command: [vllm-router]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --policy={{ .Values.router.policy }}
            - --balance-abs-threshold={{ .Values.router.imbalance }}
            - --service-discovery
            - --service-discovery-namespace={{ .Release.Namespace }}
            - --service-discovery-port=8000
            - --selector
            {{- range $label, $value := include "transom.selector" (list . "server") | fromYaml }}
            - {{ $label }}={{ $value }}
            {{- end }}
            # The default, a minute, would keep a restarted replica idle for two.
            - --health-check-interval-secs=5
            {{- range .Values.router.args }}
            - {{ kindIs "float64" . | ternary (toJson .) (toString .) | quote }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          # Ready once it has a healthy replica.
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ .Values.drain.delaySeconds | quote }}]
          resources: {{- toYaml .Values.router.resources | nindent 12 }}
          securityContext: {{- include "transom.containerSecurity" . | nindent 12 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
---
# The router finds replicas by watching the namespace's pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }} }
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }} }
{{- end }}
