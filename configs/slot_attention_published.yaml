# Slot Attention as Locatello and others (2020) trained it. See docs/reproduced.md.
model: {architecture: slot_attention, slot_dim: 64, iterations: 3}
data: {batch_size: 64}
optimizer: {name: adam, lr: 4.0e-4, beta2: 0.999, warmup_steps: 10000, half_life: 100000, decay: 0, clip: 0}
trainer: {max_steps: 500000, checkpoint_every: 5000, validate_every: 5000, log_every: 100}
