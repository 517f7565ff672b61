"""`gputrail export grafana`: what Grafana and Prometheus need to show `gputrail serve`."""
