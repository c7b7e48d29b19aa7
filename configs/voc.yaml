# `features` under the protocol of published VOC scores, in which void is background.
model: {backbone: facebook/dinov2-small, slots: 6, masks: auto}
data: {image_size: 224, fit: crop, mask_size: 320, background: ['#000000', 255], extra_scores: [mbo_class]}
experimental:
  width: 64
  decoder_width: 128
  pixels: 64
  edge_share: 0
  segment_cost: 0
  blur_cost: 0.02
