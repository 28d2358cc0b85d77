"""The statistics of pass rates and lifts, as fractions. docs/statistics.md explains the methods."""
