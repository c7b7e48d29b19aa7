# For `mvba study`: do the MVBA paper's gains appear in its own model? See docs/reproduced.md.
extends: paper_small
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
    sound_full: {model.variant: full, model.weighted_mean: true}
  contrasts: ["baseline:full", "sound_baseline:full", "sound_baseline:sound_full", "full_fixed:full"]
