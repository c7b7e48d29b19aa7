# The MVBA authors' released code: `paper`, with the details that the paper leaves out. See docs/model.md.
extends: paper
experimental: {attention: release, first_weights: release, mlps: release}
