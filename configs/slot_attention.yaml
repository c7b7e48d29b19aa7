# Plain Slot Attention, as a reference: random slots, a broadcast decoder and squared error alone.
# The encoder, optimiser and budget are those of the default recipe.
model: {variant: baseline}
experimental:
  position_channels: 8
  attention: plain
  decoder: broadcast
  segment_cost: 0
  blur_cost: 0
  colour_noise: 0
