"""Loading and saving models inside ComfyUI."""
