# The demo records into a spool, a shipper sends that to Kafka, and a worker fills the store.
#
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

volumes:
  kafka:
  spool:
  store:
