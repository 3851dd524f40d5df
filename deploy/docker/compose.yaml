# ckptserver with Prometheus and Grafana. See docs/admin/deployment.md.
name: ckptserver

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local

services:
  ckptserver:
    <<: *confined
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
      args:
        EXTRAS: ${EXTRAS:-}
    read_only: true
    # Longer than the daemon's drain timeout.
    stop_grace_period: 60s
    ulimits:
      nofile: 65536
    # Each setting is a variable, such as CKPTSERVER_QUOTA: 500G.
    environment:
      CKPTSERVER_KEEP: "2"
    ports: ["5650:5650"]
    volumes: ["spool:/var/ckpt"]

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?put a password for Grafana in deploy/docker/.env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/ckptserver.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/dashboard.json:/etc/grafana/dashboards/ckptserver.json:ro
      - ../grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/ckptserver.yml:ro
      - ../grafana/datasources.yml:/etc/grafana/provisioning/datasources/ckptserver.yml:ro
      - grafana:/var/lib/grafana

volumes:
  spool:
  prometheus:
  grafana:
