"""Quantized layers in plain torch: formats, policy and dispatch. Nothing here knows of ComfyUI."""
