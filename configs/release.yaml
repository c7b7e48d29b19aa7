# The MVBA authors' released code: `paper`, with the details that the paper leaves out. See docs/reproduced.md.
extends: paper
experimental: {as_released: true}
