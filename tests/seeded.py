"""The settings of every property test: the same examples each time, and no time limit."""

from hypothesis import settings


def seeded(examples=100):
    return settings(derandomize=True, deadline=None, database=None, max_examples=examples)
