"""`serrate bench serve`: the export formats, and a server under load."""
