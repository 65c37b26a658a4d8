"""What a cell, a column and a run of rows mean. Nothing here reads a file."""
