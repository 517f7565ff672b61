"""Captures of a serving topology, by Nsight Systems or by the engine's own profiler.

coordinator.py runs the phases over one Target for each replica. The two mechanisms' targets are in
managed_collection.py and engine_trace.py.
"""
