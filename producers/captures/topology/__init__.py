"""Captures of a serving topology, by Nsight Systems or by the engine's own profiler."""
