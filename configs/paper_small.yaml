# The MVBA authors' own model at a size that a CPU can train: 32 pixels, and ten times their rate.
extends: release
data: {image_size: 32}
optimizer: {lr: 1.0e-3, warmup_steps: 100}
trainer: {max_steps: 5000, precision: fp32}
