# The `fast` model on clips, with slots carried from frame to frame. See docs/video.md.
data: {frames: 4, train_scenes: null, val_scenes: 20, test_scenes: 100}
trainer: {max_steps: 5000, validate_every: 1000}
model: {carry: true, contrast_cost: 0.02}
