# Written by `gputrail export grafana`.
global:
  evaluation_interval: 30s
rule_files:
  - gputrail-rules.yml
scrape_configs:
  - job_name: gputrail
    scrape_interval: 15s
    scheme: http
    metrics_path: "/metrics"
    authorization:
      credentials_file: "/run/secrets/gputrail_token"
    static_configs:
      - targets: ["serve:4318"]
