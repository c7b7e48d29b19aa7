# The protocol of SPOT for VOC, in which void is background, by default with `photos`.
model: {slots: 6}
data: {protocol: voc, fit: crop, mask_size: 320, background: ['#000000', 255], extra_scores: [mbo_class]}
fallback: {extends: photos, model: {masks: auto}, trainer: {max_steps: 2000}}
