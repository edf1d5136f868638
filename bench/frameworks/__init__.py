"""Measures millpond under PyTorch and CuPy, beside their own allocators. Start with run.py."""
