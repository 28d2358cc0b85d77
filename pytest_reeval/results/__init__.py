"""The record of a run: how it is stored, scored, gated, summarised and cleared of secrets."""
