"""INT8 with a scale for each block: its quantizer and its matrix product."""
