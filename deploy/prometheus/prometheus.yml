global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alerts and the dashboard find the servers by this name.
  - job_name: ckptserver
    static_configs:
      - targets: ["ckptserver:5655"]
