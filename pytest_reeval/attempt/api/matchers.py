"""The matchers that a turn and `c` share. On `c` they look at every turn."""

from __future__ import annotations

import functools
import inspect
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Concatenate, ParamSpec, TypeVar

from pydantic import Field

from pytest_reeval.attempt.calls import check_arguments
from pytest_reeval.attempt.evidence import Match
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.text import listing, one_line
from pytest_reeval.common.usage import total_cost, total_usage
from pytest_reeval.harness.activity import is_tool, mcp_tool, skills_used, tool_calls
from pytest_reeval.harness.transcript import ToolCall
from pytest_reeval.sandbox.ignored import asked_about, matching, source_of
from pytest_reeval.spec.declared import Declared, must
from pytest_reeval.spec.values import Duration

if TYPE_CHECKING:
    from pytest_reeval.attempt.api.turn import Turn
    from pytest_reeval.attempt.diffs import TurnDiff
    from pytest_reeval.attempt.state import AttemptState

__tracebackhide__ = True

P = ParamSpec("P")
M = TypeVar("M", bound="Matchers")

Pattern = str | re.Pattern[str]
Input = Pattern | Mapping[str, object]

_Limit = Annotated[Annotated[float, Field(strict=True, ge=0)] | None, must("be a number from 0")]


class _Limits(Declared):
    tokens: _Limit
    usd: _Limit
    tool_calls: _Limit
    duration: Duration | None


def matches(pattern: Pattern | None, text: str) -> bool:
    """A string must be contained, a regular expression found. None matches anything."""
    if isinstance(pattern, re.Pattern):
        return pattern.search(text) is not None
    return pattern is None or pattern in text


def check_pattern(name: str, *patterns: object) -> None:
    for pattern in patterns:
        source = pattern.pattern if isinstance(pattern, re.Pattern) else pattern
        if not isinstance(source, str | None):
            message = f"{name}() takes text or a re.Pattern (got {one_line(repr(pattern), 80)})."
            raise ReevalError(Code.MISUSE, message)


def _matcher(method: Callable[Concatenate[M, P], Match]) -> Callable[Concatenate[M, P], Match]:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def match(self: M, /, *args: P.args, **kwargs: P.kwargs) -> Match:
        check_arguments(method.__name__, signature, (self, *args), kwargs)
        return method(self, *args, **kwargs)

    return match


class Matchers(ABC):
    _state: AttemptState

    @property
    @abstractmethod
    def _turns(self) -> Sequence[Turn]: ...

    @_matcher
    def changed(self, *globs: Pattern) -> Match:
        """The agent has so far changed a file that matches any of these, or any file at all."""
        check_pattern("changed", *globs)
        return self._touches([turn.diff for turn in self._turns[-1:]], globs)

    @_matcher
    def edited(self, path: Pattern | None = None) -> Match:
        """The workspace changed there during the turn, by whatever means."""
        check_pattern("edited", path)
        return self._touches([turn.changes for turn in self._turns], [] if path is None else [path])

    @_matcher
    def ran(self, cmd: Pattern | None = None) -> Match:
        """The agent ran a shell command that matches."""
        return self._used("ran", "shell", "command", cmd)

    @_matcher
    def searched(self, query: Pattern | None = None) -> Match:
        return self._used("searched", "web_search", "query", query)

    @_matcher
    def fetched(self, url: Pattern | None = None) -> Match:
        return self._used("fetched", "web_fetch", "url", url)

    @_matcher
    def called_tool(self, name: Pattern, input: Input | None = None) -> Match:
        """`input` is a pattern for the input's JSON, or a mapping of some of its keys."""
        check_pattern("called_tool", name, None if isinstance(input, Mapping) else input)
        calls = self._calls_of(name)
        return _among(calls, any(is_tool(call, name) and _given(call, input) for call in calls))

    @_matcher
    def called_mcp(self, server: str, tool: str, input: Input | None = None) -> Match:
        return self.called_tool(mcp_tool(server, tool), input)

    @_matcher
    def called_skill(self, name: str) -> Match:
        """The agent loaded the skill, or read its files. It need not have followed it."""
        calls = self._calls_of("skill")
        used = skills_used(calls)
        found = f"skills used: {one_line(', '.join(sorted(used))) or 'none'}"
        return Match(str(name) in used, lambda: f"{found}\n{show_calls(calls)}")

    @_matcher
    def called_in_order(self, *names: Pattern) -> Match:
        """These tools were called in this order, with any others in between."""
        check_pattern("called_in_order", *names)
        if not names:
            raise ReevalError(Code.MISUSE, "called_in_order() needs the names of tools.")
        calls = self._calls_of(*names)
        rest = iter(calls)
        return _among(calls, all(any(is_tool(call, name) for call in rest) for name in names))

    @_matcher
    def stayed_within(
        self,
        *,
        tokens: int | None = None,
        usd: float | None = None,
        tool_calls: int | None = None,
        duration: float | str | timedelta | None = None,
    ) -> Match:
        """Every limit was measured, and held."""
        given = {"tokens": tokens, "usd": usd, "tool_calls": tool_calls, "duration": duration}
        limits = self._state.arguments(_Limits, "stayed_within()", given)
        spent = {name: (self._spent(name), limit) for name, limit in limits if limit is not None}
        if not spent:
            raise ReevalError(Code.MISUSE, f"stayed_within() needs a limit: {', '.join(given)}.")
        lines = [
            f"{name}: {amount:,.6g} is {'within' if amount <= limit else 'over'} {limit:,.10g}"
            for name, (amount, limit) in spent.items()
        ]
        return Match(
            all(amount <= limit for amount, limit in spent.values()), lambda: "\n".join(lines)
        )

    def _touches(self, diffs: Sequence[TurnDiff], patterns: Sequence[Pattern]) -> Match:
        globs = (pattern for pattern in patterns if isinstance(pattern, str))
        if outside := next((glob for glob in globs if glob.startswith(("~/", "../"))), None):
            message = f"only changes in the workspace are tracked. Read {outside!r} instead."
            raise ReevalError(Code.MISUSE, message)
        state, wanted = self._state, matching(patterns) if patterns else lambda path: True
        changes = [change for diff in diffs for change in diff.files]
        ignored = [change for diff in diffs for change in diff.ignored]
        found = [change for change in changes if wanted(change.path)]
        if matched := [change for change in ignored if wanted(change.path)]:
            spans = reversed(state.conversation.spans)
            first = {each.path: each.status for span in spans for each in span.diff.ignored}
            created = {path for path, status in first.items() if status == "added"}
            found += asked_about(
                matched, patterns, state.sandboxes[0].sandbox.ignored_names, created
            )
        if not found and state.replay:
            state.replay.check_listed(ignored, [source_of(pattern) for pattern in patterns])

        def explain() -> str:
            lists = {"changed": found or changes}
            if matched and not found:
                lists["ignored, and not named by the pattern"] = matched
            return "\n".join(
                listing(title, (f"{each.status} {each.path}" for each in shown))
                for title, shown in lists.items()
            )

        return Match(bool(found), explain)

    def _spent(self, name: str) -> float:
        turns = self._turns
        if name == "duration":
            return sum(turn.duration for turn in turns)
        if name == "tool_calls":
            return len(self._calls_of("*"))
        # An oracle or a canary must be able to get past a limit that is meant for real agents.
        if not turns or self._state.cell.is_proof:
            return 0
        usage = total_usage(turn.usage for turn in turns)
        tokens = usage.total if usage else None
        amount = tokens if name == "tokens" else total_cost(turn.cost_usd for turn in turns)
        if amount is None:
            raise self._unmeasured(f"its {name}")
        return amount

    def _used(self, name: str, tool: str, key: str, pattern: Pattern | None) -> Match:
        check_pattern(name, pattern)
        calls = self._calls_of(tool)
        values = (str(call.input.get(key, "")) for call in calls if call.tool == tool)
        return _among(calls, any(matches(pattern, value) for value in values))

    def _calls_of(self, *tools: Pattern) -> list[ToolCall]:
        """Every call, given that the harness can report the use of these tools."""
        for tool in tools:
            if not self._state.cell.harness.reports(str(tool)):
                raise self._unmeasured("its tool calls" if tool == "*" else f"its use of {tool}")
            if why := self._state.cell.harness.why_off(str(tool), self._state.cell.recipe.egress):
                message = f"{why}, so a check of it would show nothing."
                raise self._state.calls.note(ReevalError(Code.UNMEASURED, message))
        return tool_calls(event for turn in self._turns for event in turn.transcript)

    def _unmeasured(self, what: str) -> ReevalError:
        message = f"{self._state.cell.harness.name} did not report {what}, which a check needs."
        return self._state.calls.note(ReevalError(Code.UNMEASURED, message))


def _given(call: ToolCall, wanted: Input | None) -> bool:
    if not isinstance(wanted, Mapping):
        return matches(wanted, _as_text(call.input))
    return all(key in call.input and _fits(value, call.input[key]) for key, value in wanted.items())


def _fits(wanted: object, value: object) -> bool:
    if isinstance(wanted, re.Pattern) or (isinstance(wanted, str) and isinstance(value, str)):
        return matches(wanted, _as_text(value))
    return wanted == value and isinstance(wanted, bool) == isinstance(value, bool)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _among(calls: Sequence[ToolCall], found: bool) -> Match:
    return Match(found, lambda: show_calls(calls))


def show_calls(calls: Iterable[ToolCall]) -> str:
    states = {True: "", False: " (failed)", None: " (unfinished)"}
    return listing("tool calls", (f"{c.tool}{states[c.ok]} {_as_text(c.input)}" for c in calls))
