"""Rounding each token of a layer's input to 8 bits, after the work that precedes the layer."""
