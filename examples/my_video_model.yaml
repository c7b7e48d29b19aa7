# mvba train --model.architecture examples/my_video_model.py:Net --config examples/my_video_model.yaml --out runs/my_video_model
# mvba study --config examples/my_video_model.yaml --out runs/my_video_study
# mvba compare runs/my_video_model runs/my_video_study/cells/full-seed0 --out runs/my_video_compared
data: {frames: 4, image_size: 32, train_scenes: null, val_scenes: 20, test_scenes: 100}
trainer: {max_steps: 1000}
study:
  seeds: 3
  arms:
    full: {model: {carry: true, contrast_cost: 0.02}}
    mine: {model.architecture: "examples/my_video_model.py:Net"}
