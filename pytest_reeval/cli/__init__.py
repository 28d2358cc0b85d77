"""The `reeval` command: a front on pytest, and readers of results."""
