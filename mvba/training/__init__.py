"""What Lightning lacks around `fit`: the run folder, resuming, signals and the CUDA graph."""
