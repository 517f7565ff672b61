"""The importer of Chrome's trace event JSON, which PyTorch's profiler writes too."""
