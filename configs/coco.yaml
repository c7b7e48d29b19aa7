# `photos` under the protocol of published COCO scores. See docs/photographs.md.
extends: photos
model: {masks: auto}
data: {mask_size: 320, overlaps: ignore, crowds: object, extra_scores: [mbo_class]}
trainer: {max_steps: 2000}
