"""One module for each command of `reeval`."""
