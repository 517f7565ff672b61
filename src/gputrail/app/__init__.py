"""The jobs that join producers, the pipeline and sinks."""
