"""From users' queries to their lists: search, the blend, filters and the second stage."""
