"""Hooks into PyTorch, CuPy and other profilers. None imports its library before the program does."""
