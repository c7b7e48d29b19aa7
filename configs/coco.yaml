# `photos` under the protocol of published COCO scores. See docs/photographs.md.
model: {backbone: facebook/dinov2-small, slots: 7, iterations: 1, masks: auto}
data: {image_size: 224, fit: crop, mask_size: 320, overlaps: ignore, crowds: object, extra_scores: [mbo_class]}
optimizer: {muon_factor: 3}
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
