"""The import hook with which pytest rewrites asserts. Every pytest run loads this module."""

import sys


def limit_assert_rewriting() -> None:
    """Have pytest rewrite the asserts of the conformance suites, and not of the whole package.

    pytest cannot use the bytecode that was installed for a module that it rewrites. A run that
    cannot save its own, as under PYTHONDONTWRITEBYTECODE or from a read-only install, would spend
    a third of a second compiling the package each time.
    """
    for finder in sys.meta_path:
        marked: set[str] = getattr(finder, "_must_rewrite", set())
        if "pytest_reeval" in marked:
            marked.remove("pytest_reeval")
            marked.add("pytest_reeval.testing")
