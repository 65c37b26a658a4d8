"""`serrate bench train` and `comms`: whole steps and runs, on one rank or several."""
