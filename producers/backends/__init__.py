"""The GpuProfiler interface, and its backends: the recorder, NVTX and RenderDoc."""
