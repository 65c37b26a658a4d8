"""The row cache: a table in host memory or in files, with its recent rows on the compute device."""

from serrate.embedding.cache.cache import Cache, cached_weight

__all__ = ["Cache", "cached_weight"]
