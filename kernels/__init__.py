"""GPU kernels, their launchers and their plain-torch references. Triton and NVRTC load on first use."""
