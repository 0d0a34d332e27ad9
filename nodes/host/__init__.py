"""All contact with ComfyUI's internals."""
