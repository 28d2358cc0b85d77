"""The log that Antigravity keeps of a trajectory. It has what the SDK's steps leave out."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict, deque
from typing import TYPE_CHECKING, NamedTuple

from pytest_reeval.harness.json_lines import LineReader, parse_object
from pytest_reeval.harness.reader import Json

if TYPE_CHECKING:
    from pytest_reeval.sandbox.sandbox import Sandbox

Subject = tuple[str, str]
"""The SDK's name for a tool, and the file or the URL that it was used on."""

_TOOLS = {
    "view_file": ("view_file", "AbsolutePath"),
    "write_to_file": ("edit_file", "TargetFile"),
    "replace_file_content": ("edit_file", "TargetFile"),
    "read_url_content": ("read_url_content", "Url"),
    "invoke_subagent": ("invoke_subagent", ""),
}
"""The SDK's name for each tool and the argument that holds its subject, by the model's name."""

_TIMES = re.compile(r"\A((Created|Completed) At: .*\n)+")


class LoggedCall(NamedTuple):
    args: Json
    output: str


def subject(tool: str, target: str) -> Subject:
    return tool, posixpath.normpath(target.removeprefix("file://"))


async def read(sandbox: Sandbox, trajectory: str) -> dict[Subject, list[LoggedCall]]:
    """Return the calls that succeeded since the last prompt.

    They are grouped by subject, because they share no id with the SDK's steps.
    """
    logs = f"{sandbox.home}/.gemini/antigravity/brain/{trajectory}/.system_generated/logs"
    process = await sandbox.spawn(["cat", f"{logs}/transcript_full.jsonl"])
    steps: dict[int, Json] = {}
    async for line in LineReader(process.stdout):
        if step := parse_object(line):
            steps = {} if step["type"] == "USER_INPUT" else steps
            steps[step["step_index"]] = step
    found = defaultdict(list)
    waiting: deque[Json] = deque()
    for _, step in sorted(steps.items()):
        if step["type"] == "PLANNER_RESPONSE":
            waiting = deque(step.get("tool_calls", ()))
        elif waiting and (call := waiting.popleft())["name"] in _TOOLS and step["status"] == "DONE":
            tool, key = _TOOLS[call["name"]]
            logged = LoggedCall(call["args"], _TIMES.sub("", step["content"]))
            found[subject(tool, call["args"].get(key, ""))].append(logged)
    return found
