# The power law on photographs. Lay it over `photos`. See docs/findings.md.
#
# Its figure there is from 800 steps on the sample of COCO, with 2,000 unlabelled images of val2017
# that are not among the test images. All arms learn from one teacher, which makes the test weak.
#   mvba study --config photos --config power_law_photos --data.root coco_sample \
#       --data.unlabelled coco_unlabelled --data.val 'train2017/*0.jpg' --data.test val2017
postprocess: edges
study:
  arms: [full, full_fixed, baseline]
  seeds: 5
  metric: fg_ari
  contrasts: ["full_fixed:full", "baseline:full"]
  table: [fg_ari, mbo, feature_mse]
