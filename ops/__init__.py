"""Quantized layers in plain torch: formats, converting, and running on the kernels. Nothing here knows of ComfyUI."""
