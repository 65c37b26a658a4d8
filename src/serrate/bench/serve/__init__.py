"""`serrate bench serve`: the export formats, a server under load, and a recommender's lists."""
