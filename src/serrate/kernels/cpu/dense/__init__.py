"""The dense half of a model: fully connected layers and the dot interaction."""
