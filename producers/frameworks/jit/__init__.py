"""Hooks in just-in-time compilers, which record each compile and its stages."""
