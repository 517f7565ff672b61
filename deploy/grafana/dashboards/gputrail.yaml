# Written by `gputrail export grafana`.
apiVersion: 1
providers:
  - name: gputrail
    folder: gputrail
    type: file
    options:
      path: "/etc/grafana/provisioning/dashboards/gputrail"
