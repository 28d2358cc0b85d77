"""The models that `reeval init` starts a project with, and that messages give as examples.

Vendors retire models, so the tests check these against their SDKs.
"""

CLAUDE = "claude-sonnet-5-6"
GPT = "gpt-6.2-sol"
GEMINI = "gemini-3.8-flash"

JUDGE = "anthropic/claude-haiku-5-5"
