"""The record of a run: its store, statistics, gates and summary."""
