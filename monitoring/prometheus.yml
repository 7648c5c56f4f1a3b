# Run on the head node:  prometheus --config.file=monitoring/prometheus.yml --web.listen-address=127.0.0.1:9090
global:
  scrape_interval: 2s

scrape_configs:
  - job_name: pushgateway
    honor_labels: true
    static_configs:
      - targets: [localhost:9091]

  - job_name: ray
    authorization:
      credentials_file: ray-token  # beside this file:  ln -s ~/.ray/auth_token monitoring/ray-token
    file_sd_configs:
      - files: [/tmp/ray/prom_metrics_service_discovery.json]
