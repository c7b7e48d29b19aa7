# The MVBA authors' released code: `paper`, with the details that the paper leaves out. See docs/reproduced.md.
extends: paper
model: {as_released: true}
