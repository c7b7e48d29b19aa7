"""The mathematics of binding: pure functions of features and labels."""
