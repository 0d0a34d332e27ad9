"""Each kernel as a `torch.library` op with a fake. Importing a module registers its ops under `torch.ops.w8a8`."""
