"""Training losses, as pure functions on tensors."""
