apiVersion: 1
providers:
  - name: Transom
    type: file
    options:
      path: $DASHBOARDS
