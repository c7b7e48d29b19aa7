"""Training: the LightningModule, its callbacks, the run folder and tracking."""
