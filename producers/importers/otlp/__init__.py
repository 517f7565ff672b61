"""The importer of OTLP files, in JSON or protobuf."""
