# The protocol of SPOT and DINOSAUR for COCO, by default with `photos`. See docs/photographs.md.
model: {slots: 7}
data: {protocol: coco, fit: crop, mask_size: 320, overlaps: ignore, crowds: object, extra_scores: [mbo_class]}
fallback: {extends: photos, model: {masks: auto}, trainer: {max_steps: 2000}}
