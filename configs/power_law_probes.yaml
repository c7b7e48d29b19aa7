# Does the power law show in the slots themselves? See docs/findings.md.
#
# The plan: both arms are probed at their last layer of slots, with `properties` and with the `set`
# readout on pairs of 2 and 4 objects. The main test is `full` against `full_fixed` on the accuracy
# of shape, by the linear head and matched by mask, paired over seeds. The rest is exploratory.
#   mvba study --config power_law_probes --out runs/probed
#   mvba probe $(printf -- '--backbone %s ' runs/probed/cells/*) --tasks pairs,properties \
#       --layers what --variants original --objects 2,4 --bags 45 --layouts 4 --image_size 64 \
#       --property_scenes 2500
seed: 200
trainer: {max_steps: 700}
data: {test_scenes: 500}
study:
  arms: [full_fixed, full]
  seeds: 5
  metric: paper_mse
