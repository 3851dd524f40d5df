apiVersion: 1
providers:
  - name: ckptserver
    type: file
    options:
      path: /etc/grafana/dashboards
