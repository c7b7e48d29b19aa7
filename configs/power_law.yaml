# Does the power law help? All seven variants, on seeds that tuning never saw. See docs/findings.md.
seed: 100
study:
  seeds: 8
  metric: paper_mse
  contrasts: ["full_fixed:full", "feature:full", "spatial:full"]
