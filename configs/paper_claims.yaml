# For `mvba study`: do the MVBA paper's gains appear in its own model? See docs/reproduced.md.
extends: paper_small
study:
  seeds: 5
  metric: paper_mse
  arms:
    baseline:
    full_fixed:
    full:
    at_bounds: {model.variant: full_fixed, experimental.alpha: [1.0, 3.0]}
  contrasts: ["baseline:full", "full_fixed:full", "at_bounds:full"]
