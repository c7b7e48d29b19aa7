# `photos` on a grid that is twice as fine, from the shipped weights on. See docs/photographs.md.
extends: photos
data: {image_size: 448}
optimizer: {lr: 1.0e-3, warmup_steps: 20}
trainer: {init_from: mvba-photos, max_steps: 150, validate_every: 50}
experimental: {place_weight: 0.05, smoothing: 8, smoothing_size: 112, carry: true}
