"""One module for each vendor's agent."""
