"""RMSNorm and RoPE on queries and keys."""
