"""Calls to models: the format of each API, routing, one transport, and what each call costs."""
