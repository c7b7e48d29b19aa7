# The MVBA paper's Table 1: `release`, for all seven variants and three seeds. See docs/reproduced.md.
extends: release
study: {seeds: 3, metric: paper_mse}
trainer: {checkpoint_every: 2500, checkpoint_minutes: 2, validate_every: 2500, log_every: 100}
