# The Complex AutoEncoder of Löwe and others (2022) on two outlines, with a schedule for a CPU.
# docs/reproduced.md lists where it departs from their paper.
extends: outlines
model: {architecture: synchrony}
data: {batch_size: 32}
optimizer: {name: adam, lr: 2.0e-3, beta2: 0.999, warmup_steps: 100, decay: 0.3, clip: 0}
trainer: {max_steps: 4000, log_every: 100}
