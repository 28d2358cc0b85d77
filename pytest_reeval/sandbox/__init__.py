"""Sandboxes: the supervisor, its one channel, the backends and their images."""
