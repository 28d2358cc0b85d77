"""A case as the body of an eval. Every check is made, whichever fail."""

from __future__ import annotations

import asyncio
import json
import re
import shlex
from collections.abc import Callable, Iterator, Sequence

from pytest_reeval.attempt.api.context import Attempt
from pytest_reeval.attempt.api.matchers import show_calls
from pytest_reeval.attempt.evidence import Match
from pytest_reeval.cases.assertions import Assertion, FileGlob, is_globbed
from pytest_reeval.cases.case import Budget, CallArgs, Case, Judge
from pytest_reeval.cases.document import Steps
from pytest_reeval.cases.uses import Use, uses_of
from pytest_reeval.common.subset import is_subset
from pytest_reeval.common.text import listing, plural, tail
from pytest_reeval.harness.activity import tool_calls
from pytest_reeval.harness.transcript import Failure

__tracebackhide__ = True

_Check = tuple[Steps, str, object]
"""Its field in the case, its label, and its value."""

_ABOUT_TOOLS = re.compile(r"\b(tool|mock)", re.IGNORECASE)


async def run_case(c: Attempt, case: Case, skill: str, place: Callable[[Steps], str]) -> None:
    """`skill` is its name in this arm, and `place` gives a field's file and line."""

    def check(steps: Steps, label: str, value: object) -> None:
        c.check(value, label, where=place(steps))

    for task in case.tasks:
        turn = await c.send(task, fresh=True)
        # Or an agent that gave up would pass a case that checks only for what must not happen.
        if turn.status != "completed":
            errors = (event.message for event in turn.transcript if isinstance(event, Failure))
            check(["task"], "the agent ends its turn", _no(listing("it said", errors)))
    for index, assertion in enumerate(case.assertions):
        check(
            ["assertions", index],
            assertion.label,
            await _assert(c, assertion, place(["assertions", index])),
        )
    for steps, label, value in _trajectory(c, case, skill):
        check(["trajectory", *steps], label, value)
    for steps, label, value in _budget(c, case.budget):
        check(["budget", *steps], label, value)
    if case.judge:
        await _judge(c, case, case.judge, check)


def _no(why: str) -> Match:
    return Match(False, lambda: why)


async def _assert(c: Attempt, assertion: Assertion, where: str) -> Match:
    name, text = "the reply", c.turns[-1].text
    if assertion.target:
        found = assertion.file or await _one_file(c, assertion.file_glob or ())
        if not isinstance(found, str):
            return found
        if assertion.kind != "json-schema":
            large = await c._search_if_large(found, assertion.pattern)
            if large is not None:
                return Match(large.passed != (assertion.kind == "not_contains"), large.explain)
        if (data := await c.read_bytes(found)) is None:
            return await c.has_file(found)
        name, text = found, data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    try:
        flaw = assertion.flaw_in(text)
    except asyncio.CancelledError:
        slow = _no(f"the search of {name} did not end in time. Its pattern may be backtracking.")
        c.check(slow, assertion.label, where=where)
        raise
    return Match(not flaw, lambda: f"{name} {flaw}:\n{tail(text) if text else '    (empty)'}")


async def _one_file(c: Attempt, glob: FileGlob) -> str | Match:
    patterns = " -o ".join(f"-path {shlex.quote(f'./{pattern}')}" for pattern in glob)
    depth = 1 + max(pattern.count("/") for pattern in glob)
    listed = await c.exec(rf"find . -maxdepth {depth} -type f \( {patterns} \) -print0")
    paths = sorted(path.removeprefix("./") for path in listed.stdout.split("\0") if path)
    # The rules are there only in the arms that have a skill, and are none of the agent's work.
    placed = {c.cell.harness.layout.rules} - {change.path for change in c.turns[-1].diff.files}
    found = [path for path in paths if is_globbed(path, glob) and path not in placed]
    if len(found) == 1:
        return found[0]
    others = listing("they are", found) if found else c.changed().explain()
    return _no(f"{' or '.join(glob)} matches {plural(len(found), 'file')}, not one\n{others}")


def _trajectory(c: Attempt, case: Case, skill: str) -> Iterator[_Check]:
    wanted, mocks = case.trajectory, {tool.name for tool in case.tools}
    calls = [call for turn in c.turns for call in tool_calls(turn.transcript)]
    uses = [use for call in calls for use in uses_of(call, mocks)]
    names = [name for name, _ in uses]

    def shown(passed: bool) -> Match:
        return Match(passed, lambda: show_calls(calls))

    for index, name in enumerate(wanted.called_):
        yield ["called", index], f"calls {name}", shown(name in names)
    for index, name in enumerate(wanted.forbidden):
        yield ["forbidden", index], f"never calls {name}", shown(name not in names)
    if wanted.order:
        rest = iter(names)
        label = f"calls {', then '.join(wanted.order)}"
        yield ["order"], label, shown(all(name in rest for name in wanted.order))
    for index, each in enumerate(wanted.call_args):
        given = json.dumps(each.contains or each.equals, ensure_ascii=False)
        how = f"{'always ' * each.every}calls {each.tool} with {'just ' * (not each.contains)}"
        yield ["call_args", index], how + given, shown(_has_arguments(each, uses))
    if (most := wanted.max_calls) is not None:
        label = f"makes at most {plural(most, 'tool call')}"
        yield ["max_calls"], label, shown(c.stayed_within(tool_calls=most).passed)
    for turn in c.turns if wanted.skill_triggered is not None else ():
        found = turn.called_skill(skill)
        label = "uses the skill" if wanted.skill_triggered else "leaves the skill alone"
        yield ["skill_triggered"], label, Match(found == wanted.skill_triggered, found.explain)


def _has_arguments(wanted: CallArgs, uses: Sequence[Use]) -> bool:
    fits = [
        is_subset(wanted.contains or wanted.equals, given)
        and (wanted.equals is None or is_subset(given, wanted.equals))
        for name, given in uses
        if name == wanted.tool
    ]
    return any(fits) and (all(fits) or not wanted.every)


def _budget(c: Attempt, budget: Budget) -> Iterator[_Check]:
    if (tokens := budget.max_tokens) is not None:
        yield ["max_tokens"], f"uses at most {tokens:,} tokens", c.stayed_within(tokens=tokens)
    if (usd := budget.max_cost_usd) is not None:
        yield ["max_cost_usd"], f"costs at most ${usd:g}", c.stayed_within(usd=usd)
    if (ms := budget.max_latency_ms) is not None:
        yield ["max_latency_ms"], f"takes at most {ms:,} ms", c.stayed_within(duration=ms / 1000)


async def _judge(
    c: Attempt, case: Case, judge: Judge, check: Callable[[Steps, str, object], None]
) -> None:
    paths = []
    for index, artifact in enumerate(judge.artifacts):
        found = artifact.path or await _one_file(c, artifact.glob or ())
        if isinstance(found, str):
            paths.append(found)
        else:
            check(["judge", "artifacts", index], "the judge's artifact is there", found)
    state = {"files": False, "diff": False, "contents": paths, "turns": "all"}
    expected = f"\n\nWhat a good result looks like: {judge.expected}" if judge.expected else ""
    for index, line in enumerate(judge.rubric):
        # Otherwise the transcript is left out, since it would tell the judge which arm this is.
        calls = {"transcript": "full"} if case.tools and _ABOUT_TOOLS.search(line) else {}
        question = f"Is this true of the agent's work? {line}{expected}"
        check(["judge", "rubric", index], line, await c.judge(question, state=state | calls))
