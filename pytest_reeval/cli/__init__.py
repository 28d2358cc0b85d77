"""The `reeval` command, which runs pytest and reads the results."""
