"""Keeps secrets out of everything that is printed, written or shown to a judge."""

from pytest_reeval.results.redaction.redactor import REDACTED, Redactor

__all__ = ["REDACTED", "Redactor"]
