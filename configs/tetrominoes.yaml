# Three bevelled pieces on black, like the Tetrominoes benchmark.
data:
  kind: tetrominoes
  min_objects: 3
  max_objects: 3
  colours: [red, green, blue, yellow, magenta, cyan]
model: {slots: 4}
