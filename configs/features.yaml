# For photographs: slots reconstruct a frozen backbone's patch features, as in DINOSAUR.
data: {image_size: 224}
model:
  backbone: facebook/dinov2-small
  slots: 6
  width: 64
  decoder_width: 128
  pixels: 64
  edge_share: 0
  segment_cost: 0
  blur_cost: 0.02
