{{/*
Patterns (PCRE2) that find a conversation's opening in a JSON body: its messages, up to the first reply to a user.
Every later turn repeats the opening, and conversations that share a system prompt and tools still differ in it.

HAProxy's json_query would not do: it gives up on most \u escapes and on nesting deeper than 20. A body may be cut off
anywhere, so closing quotes and braces are optional. Repeats are possessive, which keeps the time linear.
*/}}
{{- define "transom.patterns" }}
{{- $string := `"(?:[^"\x5c]++|\x5c.?)*+"?+` }}
{{- $object := printf `(\{(?:%s|[^"{}]++|(?-1))*+\}?+)` $string }}
{{- /* From the start of an object to one of its own keys, never that of an object inside it. */}}
{{- $toKey := printf `\s*\{(?:%s|[^"{}]++|%s)*?` $string $object }}
{{- $item := printf `\s*%s\s*,?` $object }}
{{- $beforeUser := printf `(?!%s"role"\s*:\s*"user")%s` $toKey $item }}
{{- $beforeReply := printf `(?=%s"role"\s*:\s*"(?:user|system|developer)")%s` $toKey $item }}
{{- $patterns := dict
  "toPrompt" (printf `^%s"prompt"\s*:\s*` $toKey)
  "toMessages" (printf `^%s"(?:messages|input)"\s*:\s*` $toKey)
  "opening" (printf `(?s)^(%s|\[(?:%s)*+(?:%s)*+)?.*` $string $beforeUser $beforeReply)
  "texts" (printf `(?:^|"(?:content|text|url|image_url|data)"\s*:\s*)(%s)|%s|[^"]++` $string $string)
}}
{{- /* A quote would end the argument of regsub. */}}
{{- range $name, $pattern := $patterns }}
{{- $_ := set $patterns $name (replace `"` `\x22` $pattern) }}
{{- end }}
{{- toJson $patterns }}
{{- end }}

{{- define "transom.haproxy" -}}
{{- $router := .Values.router }}
{{- $patterns := include "transom.patterns" . | fromJson }}
{{- $balance := dict "cache_aware" "leastconn" "round_robin" "roundrobin" "random" "random(1)" "power_of_two" "random(2)" }}
{{- if not (hasKey $balance $router.policy) }}
{{- fail (printf "router.policy must be one of %s." (keys $balance | sortAlpha | join ", ")) }}
{{- end -}}
global
  log stdout format raw daemon notice
  maxconn 4096
  # The default is a thread for each of the node's cores.
  nbthread 2
  # How much of a body is read before a replica is chosen. The rest is passed on as it comes.
  tune.bufsize 1048576

defaults
  mode http
  log global
  timeout http-request 60s
  timeout http-keep-alive 75s
  timeout client 5m
  timeout connect 3s
  # The longest allowed: a reply that is not streamed is silent until it is whole.
  timeout server 24d
  # So it falls to TCP to notice a node that has vanished.
  option srvtcpka
  srvtcpka-idle 30s
  srvtcpka-intvl 10s
  srvtcpka-cnt 3
  # A client that hangs up stops its generation.
  option abortonclose
  # Otherwise the kernel may hold a token back, to fill a packet.
  option http-no-delay

resolvers cluster
  {{- if $router.nameserver }}
  nameserver given {{ $router.nameserver }}
  {{- else }}
  parse-resolv-conf
  {{- end }}
  accepted_payload_size 8192

frontend clients
  bind "${LISTEN}"
  default_backend replicas
  {{- if eq $router.policy "cache_aware" }}
  option http-buffer-request

  # What names the conversation. Only texts and images count, since clients move cache_control from turn to turn, and
  # send the same content now as a string and now as a list.
  acl chat path /v1/chat/completions /v1/responses /v1/messages
  http-request set-var(req.name) 'req.body,regsub("{{ $patterns.toMessages }}",""),regsub("{{ $patterns.opening }}","\1"),regsub("{{ $patterns.texts }}","\1",g),bytes(0,262144)' if chat
  http-request set-var(req.name) 'req.body,regsub("{{ $patterns.toPrompt }}",""),bytes(0,1024)' if { path /v1/completions }
  http-request set-var(req.name) req.fhdr(x-session-id) if METH_POST
  http-request set-var(txn.conversation) var(req.name),sha1 if { var(req.name),length gt 0 }
  http-request unset-var(req.name)

  # By how many requests its replica exceeds the mean of the others. srv_conn takes no variable, hence a rule a slot.
  http-request set-var(txn.home) var(txn.conversation),table_server_id(replicas)
  {{- range $slot := untilStep 1 (add1 $router.maxReplicas | int) 1 }}
  http-request set-var(txn.load) srv_conn(replicas/replica{{ $slot }}) if { var(txn.home) -m int {{ $slot }} }
  {{- end }}
  http-request set-var(txn.others) nbsrv(replicas),sub(1)
  http-request set-var(txn.mean) be_conn(replicas),sub(txn.load),div(txn.others)
  http-request set-var(txn.excess) var(txn.load),sub(txn.mean)
  {{- end }}

backend replicas
  balance {{ get $balance $router.policy }}
  {{- if eq $router.policy "cache_aware" }}
  stick-table type binary len 20 size 1m expire 24h
  stick match var(txn.conversation) unless { var(txn.excess) -m int gt {{ $router.imbalance }} }
  # A refused request cached nothing, and one without the key must not move anybody's conversation.
  stick store-response var(txn.conversation) if { status 200 }
  {{- end }}

  option httpchk GET /health
  timeout check 5s
  # Until the checks notice that a replica is loading, draining or gone, its requests go to another. A new one counts
  # as healthy until it first fails, so a request may have to try them all, and a refused connection is a failed check.
  default-server check inter 1s fall 2 rise 1 observe layer4 error-limit 1 on-error fail-check
  retries {{ $router.maxReplicas }}
  retry-on conn-failure 503
  option redispatch 1
  server-template replica {{ $router.maxReplicas }} {{ include "transom.name" . }}-discovery.{{ .Release.Namespace }}.svc.{{ $router.clusterDomain }}:8000 resolvers cluster resolve-prefer ipv4 init-addr none
{{- end }}
