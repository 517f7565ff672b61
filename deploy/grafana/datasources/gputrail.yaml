# Written by `gputrail export grafana`.
apiVersion: 1
datasources:
  - name: gputrail metrics
    type: prometheus
    uid: gputrail-prometheus
    access: proxy
    url: "http://prometheus:9090"
    jsonData:
      timeInterval: 15s
  - name: gputrail traces
    type: jaeger
    uid: gputrail-traces
    access: proxy
    url: "http://serve:4318"
    jsonData:
      httpHeaderName1: Authorization
    secureJsonData:
      # From Grafana's environment. Set it there to the server's token.
      httpHeaderValue1: Bearer $GPUTRAIL_HTTP_TOKEN
