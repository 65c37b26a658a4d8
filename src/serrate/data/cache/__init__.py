"""Encoded rows on disk: the one pass that writes them, the fit that follows, and their reader."""
