"""The operators on sequences, beside FBGEMM, faiss and plain torch."""
