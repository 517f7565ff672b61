# The demo records into a spool, a shipper sends that to Kafka, and a worker fills the store.
# `serve` has the web page at 127.0.0.1:4318, and feeds Prometheus and Grafana (127.0.0.1:3000).
# The token is the password of both the page and Grafana's user `admin`.
#
#   (umask 077; echo "GPUTRAIL_HTTP_TOKEN=$(openssl rand -hex 24)" > .env)
#   docker compose up --build --detach
#   docker compose exec ingest gputrail top
name: gputrail

x-gputrail: &gputrail
  build: .
  environment:
    GPUTRAIL_KAFKA: kafka:19092

x-needs-kafka: &needs-kafka
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    kafka:
      condition: service_healthy

x-token: &token ${GPUTRAIL_HTTP_TOKEN:?put a token of 16 characters or more in .env; see docs/grafana.md}

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:9092:9092
    volumes:
      - kafka:/var/lib/kafka/data
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_LISTENERS: CONTAINERS://:19092,HOST://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: CONTAINERS://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CONTAINERS:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      test: /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:19092 --list
      interval: 15s
      timeout: 15s
      start_period: 60s

  demo:
    <<: *gputrail
    command: [demo, --record-only]
    volumes:
      - spool:/data/spool

  shipper:
    <<: [*gputrail, *needs-kafka]
    command: [ship]
    volumes:
      - spool:/data/spool

  ingest:
    <<: [*gputrail, *needs-kafka]
    command: [ingest]
    volumes:
      - store:/data/store

  serve:
    <<: [*gputrail, *needs-kafka]
    command: [serve]
    ports:
      - 127.0.0.1:4318:4318
    volumes:
      - received:/data/spool
      - store:/data/store
    environment:
      GPUTRAIL_KAFKA: kafka:19092
      GPUTRAIL_HTTP_BIND: 0.0.0.0
      GPUTRAIL_HTTP_ALLOWED_HOSTS: serve
      GPUTRAIL_HTTP_TOKEN: *token

  prometheus:
    image: prom/prometheus:v3.13.4
    restart: unless-stopped
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    secrets:
      - gputrail_token

  grafana:
    image: grafana/grafana:12.4.13
    restart: unless-stopped
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./deploy/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - grafana:/var/lib/grafana
    environment:
      GPUTRAIL_HTTP_TOKEN: *token
      GF_SECURITY_ADMIN_PASSWORD: *token
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/gputrail/nodes.json
      # Each of these would reach the internet.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_ANALYTICS_FEEDBACK_LINKS_ENABLED: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PLUGIN_ADMIN_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_SNAPSHOTS_EXTERNAL_ENABLED: "false"

secrets:
  gputrail_token:
    environment: GPUTRAIL_HTTP_TOKEN

volumes:
  grafana:
  kafka:
  prometheus:
  received:
  spool:
  store:
