"""The `w8a8` command. It needs no ComfyUI."""
