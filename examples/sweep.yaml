# wandb sweep examples/sweep.yaml, then: wandb agent SWEEP_ID
method: random
metric: {name: val/loss, goal: minimize}
parameters:
  optimizer.lr: {distribution: log_uniform_values, min: 0.0005, max: 0.008}
  model.variant: {values: [baseline, full_fixed, full]}
command: ["${env}", "${interpreter}", "-m", "mvba", "train", "--wandb.artifacts=true", "${args}"]
