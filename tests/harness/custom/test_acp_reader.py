"""The shapes are those that goose, OpenCode, Gemini CLI and Copilot CLI send."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_reeval.harness.custom.acp_reader import AcpReader
from pytest_reeval.harness.transcript import Message, Reasoning, Transcript
from pytest_reeval.spec.layout import InstalledParts, McpServer

from ...seeded import seeded

LOADOUT = InstalledParts(skills=("house",), servers={"my-docs": McpServer(transport="stdio")})
CALL = {"sessionUpdate": "tool_call", "toolCallId": "1"}
UPDATE = {"sessionUpdate": "tool_call_update", "toolCallId": "1"}


def read(*updates):
    reader = AcpReader(Transcript(), "/w", LOADOUT)
    for update in updates:
        reader.read(update)
    return reader


def diff(old):
    return [{"type": "diff", "path": "/w/a", "oldText": old, "newText": "new"}]


def chunk(kind, text, **more):
    return {"sessionUpdate": f"agent_{kind}_chunk", "content": {"text": text}, **more}


@pytest.mark.parametrize(
    ("call", "tool", "input"),
    [
        ({"kind": "execute", "title": "ls -l"}, "shell", {"command": "ls -l"}),
        ({"kind": "execute", "title": "my-docs/run"}, "shell", {"command": "my-docs/run"}),
        ({"kind": "read", "locations": [{"path": "/w/a"}]}, "read", {"path": "a"}),
        ({"kind": "edit", "content": diff("")}, "write", {"path": "a", "content": "new"}),
        ({"kind": "edit", "content": diff("old")}, "edit", {"path": "a"}),
        ({"kind": "fetch", "rawInput": {"url": "http://a"}}, "web_fetch", {"url": "http://a"}),
        ({"title": "Using skill: house"}, "skill", {"name": "house"}),
        ({"toolCallId": "activate_skill__1", "title": '"house": G.'}, "skill", {"name": "house"}),
        ({"toolCallId": "mcp_my-docs_look_up__1"}, "mcp__my-docs__look_up", {}),
        ({"title": "my_docs_look_up", "rawInput": {"q": 1}}, "mcp__my-docs__look_up", {"q": 1}),
        ({"_meta": {"x": {"toolName": "my-docs__skill"}}}, "mcp__my-docs__skill", {}),
        ({"name": "ponder", "title": "Pondering", "kind": "think"}, "ponder", {}),
    ],
)
def test_a_call_gets_its_canonical_name(call, tool, input):
    (event,) = read(CALL | call).transcript.events

    assert (event.tool, event.input, event.ok) == (tool, input, None)


def test_a_call_that_is_described_bit_by_bit_is_one_event():
    (event,) = read(
        CALL | {"title": "bash", "kind": "execute", "rawInput": {}},
        UPDATE | {"title": "exit 3", "rawInput": {"command": "exit 3"}},
        UPDATE | {"status": "completed", "rawOutput": {"output": "no", "metadata": {"exit": 3}}},
    ).transcript.events

    assert (event.native, event.input) == ("bash", {"command": "exit 3"})
    assert (event.output, event.ok) == ("no", False)


def test_the_reply_is_the_last_message():
    start = [chunk("thought", "Hm."), chunk("message", "Look"), chunk("message", "ing.")]

    assert read(*start).transcript.events == [Reasoning("Hm."), Message("Looking.")]
    assert read(*start, CALL, chunk("message", "Done.")).text == "Done."
    assert read(*start, chunk("message", "Done.", messageId="2")).text == "Done."


FIELDS = ("title", "name", "kind", "status", "content", "locations", "rawInput", "rawOutput")
WORDS = st.sampled_from([*FIELDS, "path", "text", "completed", "execute", "edit", "skill", "exit"])
JSON = st.recursive(
    st.none() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


@seeded(100)
@given(st.lists(st.dictionaries(st.sampled_from(FIELDS), JSON), min_size=1, max_size=3))
def test_a_call_of_any_shape_is_one_call(updates):
    events = read(*(UPDATE | update for update in updates)).transcript.events

    assert [event.type for event in events].count("tool") == 1
