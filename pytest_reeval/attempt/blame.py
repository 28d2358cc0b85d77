"""Whose doing it was that an attempt did not pass. Nothing else decides that.

| Cause | In the record | In the rate |
|---|---|---|
| the agent | `fail` | yes |
| the infrastructure | `infra_error` | no |
| either of them | `infra_error`, with a `doubt` | as a range |
| the eval | `fail`, of the kind `eval` | no |

It goes by evidence that is the same for every harness: what the gateway saw of the provider and of
other hosts, what the supervisor saw of the sandbox, and the traceback of what the eval raised.
"""

from __future__ import annotations

import errno
import re
import socket
import tempfile
import traceback
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from pytest_reeval.attempt.calls import TimedOut
from pytest_reeval.attempt.checks import Checked
from pytest_reeval.attempt.tracebacks import Traceback, is_newer, is_ours
from pytest_reeval.common.errors import Code, Exit, ReevalError
from pytest_reeval.harness.activity import tool_calls
from pytest_reeval.harness.turn import has_answered, provider_fault
from pytest_reeval.models.refusals import Reason, reason_for
from pytest_reeval.results.record import Problem
from pytest_reeval.results.remarks import headline

if TYPE_CHECKING:
    from pytest_reeval.attempt.state import AttemptState

LONGEST_PAUSE = 120
"""For how many seconds a model may think in silence, and still be taken to be at work."""

LONG_SUSPENSION = 3
"""Seconds without a gateway, after which an agent may have given up on its model."""

BEFORE_A_TURN = "it failed before the agent's first turn"

_AGENTS_OWN = Code.CONTEXT_FULL, Code.BAD_TOOL_CALL
_MACHINE_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO

_WRONG_USE = re.compile(r"is not callable|context manager protocol|'await' expr|be awaited")
_CANNOT_BIND = re.compile(
    r"(\w+)\(\) (missing \d|takes \w+ (to \d+ )?positional|got an unexp|got mul)"
)
_WRONG_VALUE = re.compile(r"\(got |no NUL|takes JSON|past the limit")
"""How the API refuses a value that can have come from the agent, such as a missing file's None."""


class SeveralFailed(AssertionError):
    pass


def deciding_error(state: AttemptState, raised: BaseException | None) -> BaseException | None:
    """What an eval fails with, given what its body raised. None if it passed."""
    unawaited = state.calls.never_awaited()
    if state.calls.fault:
        return _refined(state, state.calls.fault)
    if unawaited and not isinstance(raised, TimedOut):
        return unawaited
    soft = [check for check in state.checks.made if check.failure and check.soft]
    if raised:
        for check in soft:
            raised.add_note(f"\nAn earlier check failed too: {check.message}")
        return raised
    if soft:
        return _together(soft)
    if lost := next((check for check in state.checks.made if check.went_unnoticed), None):
        message = f'the check "{lost.label}" failed in a task that was never awaited. Await it.'
        return ReevalError(Code.NOT_AWAITED, message)
    if all(check.failure for check in state.checks.made):
        message = "the eval made no check. Assert something, or call c.check()."
        return ReevalError(Code.NO_CHECK, message)
    return None


def unless_skipped_by_the_agent(
    state: AttemptState, raised: BaseException | None
) -> BaseException | None:
    """A skip that the agent's own code raises must not take its attempt out of the rate."""
    names = {kind.__name__ for kind in type(raised).__mro__}
    is_skip = names & {"Skipped", "XFailed", "SkipTest"}
    if (
        raised
        and state.started_at
        and is_skip
        and Traceback(raised).has_code_newer_than(state.started_at)
    ):
        return RuntimeError(f"it tried to skip the eval: {raised}").with_traceback(
            raised.__traceback__
        )
    return raised


def _together(failed: Sequence[Checked]) -> AssertionError:
    first = failed[0].failure
    assert first
    if len(failed) == 1:
        return first
    messages = "\n\n".join(f"{n}. {check.message}" for n, check in enumerate(failed, 1))
    return SeveralFailed(f"{len(failed)} checks failed\n\n{messages}")


def timeout_fault(state: AttemptState) -> ReevalError | None:
    """Time that ran out on a failing provider or on the judge is no verdict on the agent."""
    running, meter = state.calls.running, state.agent_meter
    if "send" in running:
        patience = min(LONGEST_PAUSE, state.calls.clock.limit / 2)
        fault = None if meter.is_being_answered else provider_fault(meter.calls)
        return fault or meter.stall(patience)
    if set(running) == {"judge"}:
        message = "the eval's time ran out while it waited for the judge"
        return ReevalError(Code.JUDGE_FAILED, message)
    return None


def diagnose(state: AttemptState | None, error: BaseException, *, in_fixture: bool) -> Problem:
    if isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        return diagnose(state, error.exceptions[0], in_fixture=in_fixture)
    if state and state.calls.fault:
        return _of_fault(state, _refined(state, state.calls.fault))
    origin = Traceback(error)
    problem = _of_exception(state, error, origin, in_fixture=in_fixture)
    if not state or problem.kind in ("infra", "eval"):
        return problem
    if excuse := _excuse(state, error, headline(problem.message)):
        return excuse
    if not state.conversation.turns and origin.has_name("send"):
        return _mistake(f"{BEFORE_A_TURN}: {problem.message}")
    return problem


def _refined(state: AttemptState, fault: ReevalError) -> ReevalError:
    """The fault under its own name, if it is the agent's doing."""
    if state.replay and (error := state.replay.recorded.error):
        for code in _AGENTS_OWN:
            if error.code == code.name:
                return ReevalError(code, error.message)
    reason = _reason(state, fault)
    if reason == "tool call":
        return ReevalError(Code.BAD_TOOL_CALL, f"the agent's tool call was malformed: {fault}")
    # A first request that is too long has nothing of the agent's own in it.
    if reason == "context" and _has_worked(state):
        return ReevalError(Code.CONTEXT_FULL, f"the agent filled its context: {fault}")
    return fault


def _reason(state: AttemptState, fault: ReevalError) -> Reason | None:
    """Why the model's provider refused the agent, if it did."""
    if fault.code is Code.HARNESS_FAILED:
        # Some agents count for themselves, and give up without asking.
        return "context" if reason_for(None, fault.message) == "context" else None
    failed = [call for call in state.agent_meter.calls if call.error]
    if not any(call.error is fault for call in failed):
        return None
    # The last, since an outage may have kept the agent from making room in its context.
    return failed[-1].reason


def _has_worked(state: AttemptState) -> bool:
    """Whether the agent has done anything that could have led to a fault."""
    return has_answered(state.agent_meter.calls) or any(
        turn.changes.files or tool_calls(turn.transcript) for turn in state.conversation.turns
    )


def _of_fault(state: AttemptState, fault: ReevalError) -> Problem:
    code, has_begun = fault.code, bool(state.conversation.turns)
    # The one limit that ends an attempt by time is pytest-timeout's, which is the suite's.
    is_too_large = code is Code.LIMIT_EXCEEDED and has_begun and not state.has_timed_out
    if code in _AGENTS_OWN or is_too_large:
        return Problem(kind="exception", message=fault.message, code=code.name)
    return _infra(code, fault.message, _doubt(state, fault) if has_begun else None)


def _doubt(state: AttemptState, fault: ReevalError) -> str | None:
    """A few words for an infra error that the agent may have caused."""
    match fault.code:
        case Code.OUT_OF_MEMORY:
            return "out of memory"
        case Code.OUT_OF_DISK:
            return "out of disk"
        case Code.NOT_RESTORABLE if state.replay:
            recorded = state.replay.recorded
            return recorded.doubt or ("not restored" if recorded.counted else None)
        case _ if not _has_worked(state):
            return None
        case Code.PROVIDER_FAILED if _reason(state, fault) == "unknown":
            return "refused by the provider"
        case Code.HARNESS_FAILED if state.seconds_suspended < LONG_SUSPENSION:
            return "broken off"
        case Code.MCP_FAILED:
            return "without an MCP server"
    return None


def _excuse(state: AttemptState, error: BaseException, failure: str) -> Problem | None:
    """What else may have caused a failure that would be the agent's."""
    turns = state.conversation.turns
    # Our own timeouts stand still meanwhile, but not the agent's or the eval's.
    if state.seconds_suspended >= LONG_SUSPENSION and (
        isinstance(error, TimeoutError) or any(turn.status == "error" for turn in turns)
    ):
        return _infra(Code.MACHINE_FAILED, f"pytest was suspended, and then: {failure}")
    for ready in state.sandboxes:
        for host, why in ready.proxy.outages():
            message = f"it failed while {host} was down ({why}): {failure}"
            return _infra(Code.HOST_DOWN, message, "with a host down" if turns else None)
    return None


def _of_exception(
    state: AttemptState | None, error: BaseException, origin: Traceback, *, in_fixture: bool
) -> Problem:
    turns = state.conversation.turns if state else []
    if isinstance(error, ReevalError):
        if error.code.exit is Exit.INFRA:
            return _infra(error.code, error.message)
        if turns and _WRONG_VALUE.search(error.message) and origin.has_computed_arguments():
            return Problem(kind="exception", message=error.message)
        return Problem(kind="eval", message=error.message, code=error.code.name)
    if isinstance(error, TimedOut) and not in_fixture:
        return Problem(kind="timeout", message=str(error))
    message = "".join(traceback.format_exception_only(error)).strip()
    if state and state.started_at and turns and origin.has_code_newer_than(state.started_at):
        return Problem(kind="exception", message=f"the agent's code raised {message}")
    if _is_a_slip(state, error, origin):
        return _mistake(message)
    is_assertion = isinstance(error, AssertionError)
    if not state or (in_fixture and not (is_assertion and turns)):
        return _infra(Code.SETUP_FAILED, f"a fixture failed: {message}")
    if not is_assertion and origin.comes_of(ConnectionError, socket.gaierror):
        # The server may be one that the agent was to start.
        why = f"the eval's own code met {message}"
        return _infra(Code.HOST_DOWN, why, "with a host down" if turns else None)
    if isinstance(error, OSError) and (problem := _of_os_error(state, error, origin, message)):
        return problem
    if failed := state.checks.failed(error):
        check = next((check for check in failed if check.failure is error), failed[0])
        if is_assertion or not check.soft:
            message = check.message or message
            return Problem(kind="judge" if check.by_judge else "assertion", message=message)
    return Problem(kind="assertion" if is_assertion else "exception", message=message)


def _is_a_slip(state: AttemptState | None, error: BaseException, origin: Traceback) -> bool:
    """An exception that no agent's work can cause, unlike a TypeError on a file that is None."""
    turns = state.conversation.turns if state else []
    began = (state and state.started_at) or datetime.now(UTC)
    match error:
        case TypeError() if call := _CANNOT_BIND.match(str(error)):
            return origin.has_function(call[1], older_than=began)
        case TypeError():
            is_wrong_use = _WRONG_USE.search(str(error)) and origin.is_on_our_object()
            return bool(is_wrong_use or re.match(r"Attempt\.\w+\(\)", str(error)))
        case AttributeError(obj=ModuleType(__file__=str(file))):
            return not is_newer(file, began)
        case AttributeError():
            return is_ours(error.obj)
        case KeyError():
            return origin.is_raised_in("os")
        case UnboundLocalError():
            # The loop or the branch that sets it depends on the agent's work.
            return not turns
        case NameError():
            # The name was to come from its code, or that ran in another process.
            is_remote = error.__cause__ and 'File "<string>"' in str(error.__cause__)
            return not (turns and (is_remote or origin.has_name("globals")))
        case ImportError():
            # The module is one that it was to write, in a place that the eval added.
            is_added = origin.has_name("sys", "syspath_prepend", "import_module", "run_module")
            return not (turns and is_added and isinstance(error, ModuleNotFoundError))
    return type(error).__name__ == "FixtureLookupError"


def _of_os_error(
    state: AttemptState, error: OSError, origin: Traceback, message: str
) -> Problem | None:
    """The agent works in its sandbox, so it has no hand in this machine's files."""
    if error.errno in _MACHINE_ERRORS:
        return _infra(Code.MACHINE_FAILED, f"the eval's own code met {message}")
    turns = state.conversation.turns
    if not isinstance(error.filename, str):
        return None
    path, root = Path(error.filename).absolute(), state.run.project.root
    is_agents_word = not origin.has_literal(path.name) and any(
        path.name in turn.text and path.name not in turn.prompt for turn in turns
    )
    # An eval that runs the agent's work on this machine does so in a temporary folder.
    is_scratch = origin.variable("tmp_path") in path.parents or (
        path.is_relative_to(tempfile.gettempdir())
        and not path.is_relative_to(root)
        and not origin.has_literal(error.filename)
    )
    return None if is_agents_word or (turns and is_scratch) else _mistake(message)


def _infra(code: Code, message: str, doubt: str | None = None) -> Problem:
    return Problem(kind="infra", message=message, code=code.name, doubt=doubt)


def _mistake(message: str) -> Problem:
    return Problem(kind="eval", message=message, code=Code.MISUSE.name)
