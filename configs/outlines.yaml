# A square and a triangle, as white outlines on black that may cross.
data:
  kind: outlines
  image_size: 32
  min_objects: 2
  max_objects: 2
  shapes: [square, triangle]
  colours: ['#ffffff']
  train_scenes: 50000
model: {slots: 3}
