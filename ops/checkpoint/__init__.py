"""Model files: recognising every 8-bit layout by its content, and writing ComfyUI's or our own. Needs no ComfyUI."""
