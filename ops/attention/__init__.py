"""Attention: which calls run in INT8, the fastest 16-bit kernel for the others, and the guard on INT8's error."""
