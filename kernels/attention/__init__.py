"""Attention with INT8 scores: a pre-pass that quantizes q, k and v, then a flash-style kernel."""
