"""Hooks into PyTorch, CuPy and other profilers. Each waits until its library is imported."""
