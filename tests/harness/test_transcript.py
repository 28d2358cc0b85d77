import json
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.harness import transcript as module
from pytest_reeval.harness.transcript import (
    Message,
    Other,
    Prompt,
    Reasoning,
    ToolCall,
    Transcript,
)

from ..seeded import seeded


def call(id, **more):
    return ToolCall(id=id, tool="shell", native="Bash", **more)


def test_parallel_calls_keep_their_order_and_get_their_own_results():
    transcript = Transcript()
    for id in "abc":
        transcript.add(call(id))
    transcript.finish("c", "third", ok=False)
    transcript.finish("a", "first", ok=True)

    assert transcript.events == [
        call("a", output="first", ok=True),
        call("b", ok=None),
        call("c", output="third", ok=False),
    ]


def test_a_result_without_a_call_is_kept():
    transcript = Transcript()
    transcript.finish("x", "stray", ok=True)

    assert transcript.events == [Other({"toolCallId": "x", "output": "stray", "ok": True})]


def test_lines():
    transcript = Transcript()
    transcript.add(Prompt("go"))
    transcript.add(call("a", input={"command": "ls"}))
    transcript.add(call("b"))
    transcript.finish("a", "x", ok=True)
    transcript.end("aborted")

    prompt, finished, unfinished, end = transcript.lines(2)

    assert datetime.fromisoformat(prompt.pop("ts")).tzname() == "UTC"
    assert isinstance(prompt.pop("atMs"), int)
    assert prompt == {"turn": 2, "type": "prompt", "text": "go"}
    assert finished.keys() == {
        *("ts", "atMs", "turn", "type", "tool", "native", "input", "output", "ok"),
        *("toolCallId", "parent", "durationMs"),
    }
    assert isinstance(finished["durationMs"], int)
    assert (unfinished["ok"], unfinished["durationMs"]) == (None, None)
    assert (end["type"], end["status"]) == ("turn-end", "aborted")
    assert isinstance(end["durationMs"], int)


def test_a_huge_output_is_whole_while_there_is_room_and_the_final_message_always(monkeypatch):
    monkeypatch.setattr(module, "MAX_CHARACTERS", 4_000_000)
    huge = "start" + "x" * 3_000_000 + "end"
    transcript = Transcript()
    transcript.add(call("a"))
    transcript.finish("a", huge, ok=True)
    transcript.add(call("b", output=huge, ok=True))
    transcript.add(Message(huge))
    transcript.add(Message("from a subagent", parent="a"))

    whole, clipped = (event.output for event in transcript.events[:2])
    assert (whole == huge, module.ends_of(whole)) == (True, None)
    assert module.ends_of(clipped) == (
        huge[: module.HEAD_CHARACTERS],
        huge[-module.TAIL_CHARACTERS :],
    )
    assert [line["output"] for line in list(transcript.lines(0))[:2]] == [clipped] * 2
    assert transcript.final_message == huge


def test_fragments_join_until_something_else_comes():
    transcript = Transcript()
    for fragment in (
        Reasoning("hm"),
        Reasoning("m"),
        Message("a"),
        Message("b"),
        Message("c", "p"),
    ):
        transcript.add_fragment(fragment)

    assert transcript.events == [Reasoning("hmm"), Message("ab"), Message("c", "p")]


any_text = st.text(st.characters() | st.sampled_from("\ud800\udfff"))
any_json = st.recursive(
    st.none() | st.floats() | st.integers() | any_text,
    lambda inner: st.lists(inner) | st.dictionaries(any_text, inner),
    max_leaves=8,
)


@seeded(50)
@given(any_text, any_json)
def test_whatever_goes_in_comes_out_as_strict_json(text, value):
    transcript = Transcript()
    transcript.add(call(text, input={text: value}))
    transcript.finish(text, text, ok=True)
    transcript.add_fragment(Message(text))
    transcript.add_fragment(Message(text))
    transcript.add(Other(value))

    lines = list(transcript.lines(0))

    assert json.loads(json.dumps(lines, ensure_ascii=False, allow_nan=False).encode()) == lines
    assert [line["type"] for line in lines] == ["tool", "text", "other"]


def test_deep_nesting_is_cut():
    nested = []
    for _ in range(5000):
        nested = [nested]
    transcript = Transcript()
    transcript.add(Other(nested))

    assert "nested too deeply" in json.dumps(list(transcript.lines(0)))


@pytest.mark.parametrize(("limit", "value"), [("MAX_EVENTS", 3), ("MAX_CHARACTERS", 400)])
def test_a_turn_past_a_limit_is_refused_but_can_still_end(monkeypatch, limit, value):
    monkeypatch.setattr(module, limit, value)
    transcript = Transcript()
    for _ in range(3):
        transcript.add(Message("x" * 100))

    with pytest.raises(ReevalError, match=f"past {value}") as raised:
        transcript.add(Message("x" * 100))
    transcript.end("error")

    assert raised.value.code is Code.LIMIT_EXCEEDED
    assert len(transcript.events) == 4


def test_the_raw_stream_is_kept_on_request_and_bounded(monkeypatch):
    monkeypatch.setattr(module, "MAX_CHARACTERS", 10)
    plain, keeping = Transcript(), Transcript(keep_raw=True)
    for line in ("", "one", "two", "three", ""):
        plain.add_raw(line)
        keeping.add_raw(line)

    assert (plain.raw, keeping.raw) == ([], ["", "one", "two"])


def test_events_that_come_to_light_later_go_where_they_happened():
    transcript = Transcript()
    transcript.add(ToolCall(id="a", tool="agent", native="task"))
    transcript.finish("a", "done", ok=True)
    transcript.add(ToolCall(id="b", tool="shell", native="bash"))

    with transcript.inserting(1):
        transcript.add(Message("Looking.", parent="a"))
        transcript.add(ToolCall(id="c", tool="shell", native="bash", parent="a"))
    transcript.finish("b", "from b", ok=True)
    transcript.finish("c", "from c", ok=True)
    transcript.amend(0, "failed after all", ok=False)

    lines = list(transcript.lines(0))
    assert [line.get("output") for line in lines] == ["failed after all", None, "from c", "from b"]
    assert [line.get("ok") for line in lines] == [False, None, True, True]
    assert lines[0]["atMs"] == lines[2]["atMs"]
    assert lines[0]["durationMs"] is not None
