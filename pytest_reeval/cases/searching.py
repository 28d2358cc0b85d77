"""Searching with a case's regular expressions, in a process that can be killed.

A pattern that backtracks can run for years, and `re` lets no other thread run meanwhile.
"""

from __future__ import annotations

import asyncio
import pickle
import sys
from contextlib import suppress
from typing import Any

from pytest_reeval.spec.errors import Code, ReevalError
from pytest_reeval.spec.schemas import JsonSchema, validator_of
from pytest_reeval.spec.text import one_line

# The timer ends a search whose parent was killed.
_START = """\
import pickle, signal, sys
seconds, sys.path[:], given, subject = pickle.load(sys.stdin.buffer)
signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
"""
_SEARCH = """\
import re
answer = bool(re.search(given, subject))
"""
_VALIDATE = """\
import jsonschema, referencing
dialect, schema = given
errors = getattr(jsonschema, dialect)(schema, registry=referencing.Registry()).iter_errors(subject)
answer = next(((error.json_path, error.message) for error in errors), None)
"""
_END = "pickle.dump(answer, sys.stdout.buffer)"


async def has_match(pattern: str, text: str, timeout: float) -> bool:
    return bool(await _ask(_SEARCH, pattern, text, timeout))


async def first_error(schema: JsonSchema, value: Any, timeout: float) -> str | None:
    """Where and how a value breaks the schema."""
    validator = validator_of(schema)
    if "'pattern" in repr(schema):
        found = await _ask(_VALIDATE, (type(validator).__name__, schema), value, timeout)
    else:
        found = next(((e.json_path, e.message) for e in validator.iter_errors(value)), None)
    return f"{found[0]} ({one_line(found[1])})" if found else None


async def _ask(code: str, given: object, subject: object, timeout: float) -> Any:
    """`timeout` is the eval's, which cancels the search before the search's own timer does."""
    question = pickle.dumps((timeout + 10, sys.path, given, subject))
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-ISc", _START + code + _END, stdin=pipe, stdout=pipe, stderr=pipe
    )
    try:
        answer, errors = await process.communicate(question)
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
    if process.returncode:
        cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
        cause = cause or f"exit code {process.returncode}"
        raise ReevalError(Code.INTERNAL, f"the search for a case's pattern failed: {cause}")
    return pickle.loads(answer)
