# Does the power law show in the slots themselves? See docs/power_law.md.
#
# The plan: both arms are probed at their last layer of slots, with `properties` and with the `set`
# readout on pairs of 2 and 4 objects. The main test is `full` against `full_fixed` on the accuracy
# of shape, by the linear head and matched by mask, paired over seeds. The rest is exploratory.
seed: 200
trainer: {max_steps: 700}
data: {test_scenes: 500}
study:
  arms: [full_fixed, full]
  seeds: 5
  metric: paper_mse
