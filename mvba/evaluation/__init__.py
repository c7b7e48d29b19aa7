"""Runs a trained model over images: scores, floors and predictions."""
