name: transom

services:
  transom:
    build:
      context: ..
    image: transom:cpu
    command: ["${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    environment: # passed on when set
      - HF_TOKEN
      - TRANSOM_API_KEY
    env_file:
      - path: transom.env # any other TRANSOM_* variables
        required: false
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["cache:/cache"]
    stop_grace_period: 30s # above --shutdown-timeout
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # as a viewer
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/transom.json
      DASHBOARDS: /etc/grafana/dashboards
      PROMETHEUS_URL: http://prometheus:9090
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  cache:
  prometheus:
