# The power law on plain Slot Attention, without the priors that may do the grouping for it.
seed: 100
study:
  seeds: 8
  metric: paper_mse
  arms:
    full_fixed: {config: fast_without_priors}
    full: {config: fast_without_priors}
