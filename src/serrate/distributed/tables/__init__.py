"""Sharded tables: input distribution, lookup and output distribution."""
