"""The 2:4 INT8 matrix product, and the compressed form that it reads."""
