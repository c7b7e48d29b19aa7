# For `mvba study`: MVBA against Slot Attention on the same tetrominoes, each with its own recipe.
extends: tetrominoes
data: {image_size: 35, train_scenes: 60000}
study:
  seeds: 3
  metric: fg_ari
  arms:
    full: {model.encoder.init_args: {stride: 1}} # since 35 is odd
    slot_attention: {config: slot_attention_small}
