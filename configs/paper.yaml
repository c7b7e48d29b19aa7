# The MVBA paper's model and training, as its text has them: 50 epochs of 8,000 scenes.
model: {architecture: paper, slots: 4, slot_dim: 128}
optimizer: {name: adam, lr: 1.0e-4, beta2: 0.999, warmup_steps: 0, decay: 0, clip: 0}
trainer: {max_steps: 25000}
