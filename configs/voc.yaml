# `photos` under the protocol of published VOC scores, in which void is background.
extends: photos
model: {slots: 6, masks: auto}
data: {mask_size: 320, background: ['#000000', 255], extra_scores: [mbo_class]}
trainer: {max_steps: 2000}
