"""The mean and standard deviation, by channel, with which pixels are standardised."""

PIXEL_UNITS = {
    "generic": ((0.5, 0.5, 0.5), (0.25, 0.25, 0.25)),
    # Those of the MVBA paper's training images.
    "published": ((0.8837, 0.8652, 0.8769), (0.19238, 0.23000, 0.21499)),
}
