# The power law where colour alone does not group an object.
seed: 100
study:
  seeds: 8
  metric: paper_mse
  arms:
    full_fixed: {config: textured}
    full: {config: textured}
