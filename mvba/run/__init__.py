"""What Lightning lacks: the run folder, resume, W&B and signals, around `fit` and `test`."""
