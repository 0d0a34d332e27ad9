"""The dense 8-bit matrix product, with the work that follows the layer."""
