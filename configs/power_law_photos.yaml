# The power law on photographs. Lay it over `photos`. See docs/power_law.md.
postprocess: edges
study:
  arms: [full, full_fixed, baseline]
  seeds: 5
  metric: fg_ari
  contrasts: ["full_fixed:full", "baseline:full"]
  table: [fg_ari, mbo, feature_mse]
