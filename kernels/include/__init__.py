"""CUDA text that several operations share."""
