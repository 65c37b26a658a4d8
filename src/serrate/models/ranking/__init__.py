"""Rankers: `model(dense_features, sparse_features) -> logits [B, K]`, one file a model."""
