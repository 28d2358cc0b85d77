"""The pytest side: options, collection, scheduling and reporting."""

import sys
from types import ModuleType


def spare_from_rewriting() -> None:
    """Leave only the conformance suites for pytest to rewrite the asserts of.

    It would do the whole package, as for every plugin, and so compile it again in each run that
    cannot write bytecode: under PYTHONDONTWRITEBYTECODE, or from a read-only install.
    """
    for finder in sys.meta_path:
        marked: set[str] = getattr(finder, "_must_rewrite", set())
        if "pytest_reeval" in marked:
            marked.remove("pytest_reeval")
            marked.add("pytest_reeval.testing")


def forget_unloaded() -> None:
    """pytester unloads what an in-process run imported, but leaves it among this package's names.

    The next run would then use two copies of a module.
    """
    for package in [module for name, module in sys.modules.items() if name.startswith(__name__)]:
        for name, value in list(vars(package).items()):
            if isinstance(value, ModuleType) and value.__name__ not in sys.modules:
                delattr(package, name)


spare_from_rewriting()
