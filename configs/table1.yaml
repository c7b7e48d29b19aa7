# The MVBA paper's Table 1: `release`, for all seven variants and three seeds. One more arm is the
# baseline with Locatello's weighted mean. See docs/reproduced.md.
extends: release
study:
  seeds: 3
  metric: paper_mse
  arms:
    baseline:
    spatial_fixed:
    feature_fixed:
    full_fixed:
    spatial:
    feature:
    full:
    sound_baseline: {model.variant: baseline, model.weighted_mean: true}
trainer: {checkpoint_every: 2500, checkpoint_minutes: 2, validate_every: 2500, log_every: 100}
