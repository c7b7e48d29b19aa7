# mvba study --config examples/my_model.yaml --out runs/my_study
data: {image_size: 32}
trainer: {max_steps: 1000}
study:
  metric: fg_ari
  seeds: 3
  contrasts: ["full:mine", "slot_attention:mine"]
  arms:
    mine: {model.architecture: "examples/my_model.py:Net"}
    full:
    slot_attention: # the published model, on this study's small budget
      model.architecture: slot_attention
      model.width: 32
      optimizer: {name: adam, lr: 4.0e-4, beta2: 0.999}
