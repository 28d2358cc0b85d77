"""Running the items of evals, several at once."""
