# CLEVRTex's own protocol. Its `miou_all` counts the background.
model: {slots: 11, masks: auto}
data: {image_size: 128, fit: crop, crop: 0.8, extra_scores: [miou_all]}
