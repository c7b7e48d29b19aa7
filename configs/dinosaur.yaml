# DINOSAUR with its MLP decoder, as Seitzer and others (2023) trained it on COCO. See docs/baselines.md.
extends: slot_attention_published
model: {architecture: dinosaur, backbone: facebook/dinov2-small, slots: 7, slot_dim: 256}
data: {image_size: 224, fit: crop}
optimizer: {clip: 1.0}
trainer: {precision: fp32}
fallback: {extends: coco}
