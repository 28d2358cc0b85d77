"""Talking to models: each API's format, one transport, and what each call costs."""
