# `photos` on a grid that is twice as fine, from the shipped weights on. See docs/photographs.md.
extends: photos
model: {architecture: photos, place_weight: 0.05, guide_weight: 1, carry: true}
data: {image_size: 448, mask_size: 224}  # scored as `photos` is
optimizer: {lr: 2.0e-4, warmup_steps: 20}
trainer: {init_from: mvba-photos, max_steps: 100, validate_every: 50}
postprocess: {smoothing_size: 112}  # for `--postprocess edges`
