# The default model: nothing differs from the defaults. `mvba train --print_config` shows them.
model: {architecture: fast}
