"""LoRAs and merges on quantized layers."""
