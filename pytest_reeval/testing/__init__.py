"""Tools for tests: a scripted model, and conformance suites for sandboxes and harnesses."""

from pytest_reeval.testing.scripted.model import ScriptedModel

__all__ = ["ScriptedModel"]
