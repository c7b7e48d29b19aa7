"""Steps that improve a trained model's masks. They see the image, and never a true mask."""
