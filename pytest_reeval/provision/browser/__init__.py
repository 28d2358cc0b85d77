"""Screenshots of an app in a sandbox, by a browser on the host."""
