"""The commands of `reeval`. Those that share a module need much the same imports."""
