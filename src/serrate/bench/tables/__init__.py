"""`serrate bench tables`: lookups and table steps, their memory, dynamic ids and the row cache."""
