# The small Slot Attention of Locatello and others (2020) on tetrominoes, with a schedule for a CPU.
# docs/reproduced.md lists where it departs from their paper.
extends: tetrominoes
model:
  architecture: slot_attention
  slot_dim: 32
  iterations: 5
  width: 32
  encoder_kernel: 3
  broadcast_size: 9
  decoder_layers: 0
  learned_slots: true
data: {image_size: 35, batch_size: 8, train_scenes: 60000}
optimizer: {name: muon, lr: 1.0e-3}
trainer: {max_steps: 10000, validate_every: 1000, log_every: 100}
