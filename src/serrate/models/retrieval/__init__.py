"""Models that give users and items vectors, whose dot product says what to recommend."""
