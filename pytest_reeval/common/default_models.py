"""The models that `reeval init` starts a project with, and that messages give as examples.

Vendors retire models, so the tests check these against their SDKs.
"""

CLAUDE = "claude-sonnet-5-6"
GEMINI = "gemini-3.8-flash"

GPT = "gpt-5.5"
"""This model must take tools over Chat Completions too, which later ones refuse as they reason."""

JUDGE = "anthropic/claude-haiku-5-5"
