"""Sandboxes: the backends that start them, the supervisor inside, and the channel to it."""
