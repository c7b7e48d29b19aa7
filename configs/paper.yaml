# The MVBA paper's model and training, as its text has them: 50 epochs of 8,000 scenes.
model: {slots: 4, slot_dim: 128}
optimizer: {name: adam, lr: 1.0e-4, beta2: 0.999, warmup_steps: 0, decay: 0, clip: 0}
trainer: {max_steps: 25000}
experimental:
  standardise: published
  encoder: paper
  width: 64
  stride: 1
  position_channels: 8
  attention: paper
  heads: 4
  dropout: 0.1
  binding_width: 256
  where_kernels: [3, 5, 7]
  build_on_slots: false
  decoder: paper
  pixels: 0
  segment_cost: 0
  blur_cost: 0
  colour_noise: 0
