"""`serrate bench data`: from a raw log to batches."""
