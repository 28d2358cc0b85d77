"""The modules and the environment variables that an eval's code looks up by their names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import resolve_name

from pytest_reeval.plan.fingerprints.expressions import UNKNOWN, CallsInCode, Evaluator, argument

_OF_THE_MACHINE = re.compile(
    r"(PYTEST|GITHUB|RUNNER|CI|BUILDKITE|CIRCLE|XDG|DOCKER|SSH|REEVAL|LC)(_.*)?|HOME|USER|LOGNAME"
    r"|SHELL|TERM|LANG|HOSTNAME|VIRTUAL_ENV|TE?MP(DIR)?|(OLD)?PWD|(PYTHON)?PATH|.*(URL|PORT|PROXY)"
)


def modules_named(code: CallsInCode, parameters: Mapping[str, object]) -> Iterator[str]:
    """The modules that `import_module` is asked for."""
    evaluator = Evaluator(code, parameters)
    for call, scope in (
        *code.by_name.get("import_module", ()),
        *code.by_name.get("__import__", ()),
    ):
        for name in map(str, evaluator.values(argument(call, 0, "name"), scope)):
            with suppress(ImportError):
                package = evaluator.values(argument(call, 1, "package"), scope)
                dotted = resolve_name(name, str(package[0]) if package else "")
                parent, _, last = dotted.rpartition(".")
                if UNKNOWN not in last:
                    yield dotted
                elif folder := code.modules.folder(parent):
                    files = folder.glob(re.sub(f"{UNKNOWN}+", "*", last) + ".py")
                    yield from sorted(f"{parent}.{file.stem}" for file in files)


def variables_named(code: CallsInCode, parameters: Mapping[str, object]) -> set[str]:
    """The environment variables that an attempt reads, but for those that describe the machine."""
    evaluator = Evaluator(code, parameters)
    reads = (read for read in code.variable_reads if code.pieces[read[1].piece])
    names = {str(name) for node, scope in reads for name in evaluator.values(node, scope)}
    return {name for name in names if not _OF_THE_MACHINE.fullmatch(name)}
