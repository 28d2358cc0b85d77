"""Whose doing it was that an attempt ended as it did."""

from __future__ import annotations

import re
import traceback
from collections.abc import Sequence

from pytest_reeval.attempt.calls import TimedOut
from pytest_reeval.attempt.checks import Checked
from pytest_reeval.attempt.life import Life
from pytest_reeval.results.record import Problem
from pytest_reeval.spec.errors import Code, Exit, ReevalError

_PACKAGE = __name__.partition(".")[0]
_WRONG_USE = re.compile(r"^Attempt\.\w+\(\)|is not callable|context manager protocol|'await' expr")


class SeveralFailed(AssertionError):
    pass


def deciding_error(life: Life, raised: BaseException | None) -> BaseException | None:
    """What an eval fails with, given what its body raised. None if it passed."""
    unawaited = life.calls.never_awaited()
    if life.calls.fault:
        return life.calls.fault
    if unawaited and not isinstance(raised, TimedOut):
        return unawaited
    soft = [check for check in life.checks.made if check.failure and check.soft]
    if raised:
        for check in soft:
            raised.add_note(f"\nAn earlier check failed too: {check.message}")
        return raised
    if soft:
        return _together(soft)
    if lost := next((check for check in life.checks.made if check.went_unnoticed), None):
        message = f'the check "{lost.label}" failed in a task that was never awaited. Await it.'
        return ReevalError(Code.NOT_AWAITED, message)
    if all(check.failure for check in life.checks.made):
        message = "the eval made no check. Assert something, or call c.check()."
        return ReevalError(Code.NO_CHECK, message)
    return None


def _together(failed: Sequence[Checked]) -> AssertionError:
    first = failed[0].failure
    assert first
    if len(failed) == 1:
        return first
    messages = "\n\n".join(f"{n}. {check.message}" for n, check in enumerate(failed, 1))
    return SeveralFailed(f"{len(failed)} checks failed\n\n{messages}")


def diagnose(life: Life | None, error: BaseException, *, in_fixture: bool) -> Problem:
    if isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        return diagnose(life, error.exceptions[0], in_fixture=in_fixture)
    error = (life and life.calls.fault) or error
    if isinstance(error, ReevalError):
        is_fault = error.code.exit is Exit.INFRA or (life and error is life.calls.fault)
        return Problem(
            kind="infra" if is_fault else "eval", message=str(error), code=error.code.name
        )
    if isinstance(error, TimedOut):
        return Problem(kind="timeout", message=str(error))
    message = "".join(traceback.format_exception_only(error)).strip()
    if _is_a_slip(error):
        return Problem(kind="eval", message=message, code=Code.MISUSE.name)
    is_assertion = isinstance(error, AssertionError)
    if in_fixture and not (is_assertion and life and life.conversation.turns):
        code = Code.SETUP_FAILED.name
        return Problem(kind="infra", message=f"a fixture failed: {message}", code=code)
    if failed := life and life.checks.failed(error):
        check = next((check for check in failed if check.failure is error), failed[0])
        if is_assertion or not check.soft:
            message = check.message or message
            return Problem(kind="judge" if check.by_judge else "assertion", message=message)
    return Problem(kind="assertion" if is_assertion else "exception", message=message)


def _is_a_slip(error: BaseException) -> bool:
    """An exception that no agent's work can cause, unlike a TypeError on a file that is None."""
    if isinstance(error, TypeError):
        return bool(_WRONG_USE.search(str(error)))
    if isinstance(error, AttributeError):
        return type(error.obj).__module__.partition(".")[0] == _PACKAGE
    return (
        isinstance(error, NameError | ImportError) or type(error).__name__ == "FixtureLookupError"
    )
