"""Quantized weights against float inputs: a matmul for a few tokens, and dequantizing for many."""
