# `full` differs from `full_fixed` in more than its exponent. Each control keeps one other difference.
seed: 100
study:
  seeds: 8
  metric: paper_mse
  arms:
    full_fixed:
    full:
    constant: {model.variant: full_fixed, model.alpha: 1.6}
    below_one: {model.variant: full, model.alpha_min: 0.25}
    gain: {model.variant: full, model.alpha_as: gain}
    wide: {model.variant: baseline, model.slot_dim: 80, model.decoder_width: 80}
  contrasts: ["constant:full", "below_one:full", "gain:full", "wide:full"]
