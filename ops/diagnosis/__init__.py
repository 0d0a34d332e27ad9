"""What this machine can run, and how fast: the work behind `w8a8 doctor` and the W8A8Doctor node."""
