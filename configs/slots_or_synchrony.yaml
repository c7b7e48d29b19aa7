# For `mvba study`: MVBA's slots against binding by phase, each with its own recipe, on the paper's
# scenes at 32 pixels. Lay `outlines` over it for the other scenes. See docs/findings.md.
data: {image_size: 32, train_scenes: 50000}
trainer: {log_every: 100}
study:
  seeds: 3
  metric: fg_ari
  arms:
    full:
    synchrony:
      model.architecture: synchrony
      data.batch_size: 32
      optimizer: {name: adam, lr: 2.0e-3, beta2: 0.999, warmup_steps: 100, decay: 0.3, clip: 0}
      trainer.max_steps: 4000
