"""The run's budget: the caps, what is spent and reserved, and what a resume may spend."""
