# For photographs: slots group a backbone's patches as its own attention does. See docs/photographs.md.
model: {backbone: facebook/dinov2-small, slots: 7, iterations: 1, masks: attention}
data: {image_size: 224, fit: crop}
optimizer: {muon_factor: 3}
trainer: {max_steps: 800}
experimental:
  width: 64
  feature_dropout: 0.25
  attention: clustered
  pixels: 32
  edge_share: 0
  segment_cost: 0
  blur_cost: 0
  teacher_cost: 10
  smoothing: 4
