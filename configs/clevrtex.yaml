# CLEVRTex's own protocol, by default with `fast`. Its `miou_all` counts the background.
model: {slots: 11}
data: {protocol: clevrtex, image_size: 128, mask_size: null, fit: crop, crop: 0.8, extra_scores: [miou_all]}
fallback: {model: {masks: auto}}
