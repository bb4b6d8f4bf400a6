# Required: an image built from the Dockerfile, such as registry.example.com/transom:0.1.0-cuda.
image: ""
imagePullSecrets: []

model: HuggingFaceTB/SmolLM2-135M-Instruct
# More flags of `transom serve`, such as --max-model-len=32768.
args: []
env: []
# Not used with KEDA.
replicas: 2

# Each replica asks for one nvidia.com/gpu. Needs the CUDA image.
gpu: false
# On a CPU the limits set the cache's size and the number of threads. These suit the default model.
resources:
  requests: {cpu: 2, memory: 4Gi}
  limits: {cpu: 2, memory: 4Gi}

# For each: name a Secret and its key, or give a value for the chart to put in one.
hubToken: {existingSecret: "", key: hub-token, value: ""}
apiKey: {existingSecret: "", key: api-key, value: ""}

# Models and compiled kernels. Without a claim, each new pod downloads and compiles again.
cache:
  # Must be ReadWriteMany if replicas run on several nodes.
  existingClaim: ""
  sizeLimit: 100Gi
sharedMemory: 1Gi

# How long a replica may take to download and load the model.
startupSeconds: 1800
drain:
  # A pod that is being removed goes on taking requests for this long, while Services drop it.
  delaySeconds: 5
  # Then running requests get this long: --shutdown-timeout.
  timeoutSeconds: 25
# With no spare GPU for a new pod, use maxSurge: 0 and maxUnavailable: 1.
strategy:
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}

service: {type: ClusterIP, port: 8000}

router:
  enabled: true
  image: haproxy:3.2
  # cache_aware keeps a conversation on one replica. round_robin, random and power_of_two do not.
  policy: cache_aware
  # A conversation moves when its replica holds over this many requests more than the mean of the others.
  imbalance: 8
  # The most replicas that it can use, counting those that a rollout adds.
  maxReplicas: 64
  # It finds them in DNS: under this domain, and from this ADDRESS:PORT if not from the pod's own name server.
  clusterDomain: cluster.local
  nameserver: ""
  resources:
    requests: {cpu: 250m, memory: 512Mi}

# Needs the Prometheus operator.
serviceMonitor:
  enabled: false
  interval: 15s
  # Those that your Prometheus selects monitors by.
  labels: {}

# Needs KEDA, and a Prometheus that scrapes through the ServiceMonitor.
keda:
  enabled: false
  prometheusUrl: ""
  minReplicas: 1
  maxReplicas: 8
  # There are enough replicas to keep both averages under these. `running` stops a busy fleet with an empty queue from
  # shrinking.
  perReplica: {waiting: 4, running: 32}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
podAnnotations: {}
runtimeClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
