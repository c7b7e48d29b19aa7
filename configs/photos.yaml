# For photographs: slots group a backbone's patches as its own attention does. See docs/photographs.md.
model: {architecture: photos, backbone: facebook/dinov2-small, slots: 7, iterations: 1, masks: attention}
data: {image_size: 224, fit: crop}
optimizer: {muon_factor: 3}
trainer: {max_steps: 800}
