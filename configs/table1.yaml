# The MVBA paper's Table 1: `release`, for all seven variants and three seeds. See docs/gpu.md.
study: {seeds: 3, metric: paper_mse}
model: {slots: 4, slot_dim: 128}
optimizer: {name: adam, lr: 1.0e-4, beta2: 0.999, warmup_steps: 0, decay: 0, clip: 0}
trainer: {max_steps: 25000, checkpoint_every: 2500, checkpoint_minutes: 2, validate_every: 2500, log_every: 100}
experimental:
  standardise: published
  encoder: paper
  width: 64
  stride: 1
  position_channels: 8
  attention: release
  first_weights: release
  mlps: release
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
