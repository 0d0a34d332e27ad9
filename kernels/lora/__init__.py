"""A LoRA's down-projection, taken from a quantized input."""
