# DINOSAUR with its MLP decoder, as Seitzer and others (2023) trained it on COCO. See docs/reproduced.md.
extends: slot_attention_published
model: {architecture: dinosaur, backbone: facebook/dinov2-small, slots: 7, slot_dim: 256}
data: {image_size: 224, fit: crop, resize: bicubic, augment: [flip]}
optimizer: {clip: 1.0, half_life_from: 10000}
trainer: {precision: fp32}
fallback: {extends: coco}
