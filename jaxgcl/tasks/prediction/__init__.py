"""The predictor of classes, numbers and tags."""
