"""Finding evals, expanding each into items, and choosing which of them run."""
