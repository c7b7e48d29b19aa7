# The `baseline` variant of `fast`, with plain attention, random slots and a broadcast decoder.
# It keeps the default encoder, optimiser and budget. `slot_attention_published` is the one to cite.
model:
  variant: baseline
  encoder: {init_args: {position_channels: 8}}
  attention: plain
  decoder: broadcast
  segment_cost: 0
  blur_cost: 0
