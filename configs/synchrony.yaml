# The Complex AutoEncoder on two outlines, as Löwe and others (2022) trained it. See docs/baselines.md.
extends: outlines
model: {architecture: synchrony}
data: {batch_size: 64}
optimizer: {name: adam, lr: 1.0e-3, beta2: 0.999, warmup_steps: 500, decay: 0, clip: 0}
trainer: {max_steps: 10000, validate_every: 1000, log_every: 100}
