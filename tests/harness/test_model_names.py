import pytest

from pytest_reeval.harness.model_names import is_same_model, models_of
from pytest_reeval.models.calls import ModelCall

SAME = """
claude-sonnet-4-5 claude-sonnet-4-5-20250929
claude-sonnet-4-0 claude-sonnet-4-20250514
claude-3-5-haiku-latest claude-3-5-haiku-20241022
claude-sonnet-4-5 us.anthropic.claude-sonnet-4-5-20250929-v1:0
claude-sonnet-4-5 claude-sonnet-4-5@20250929
claude-opus-5-6[1m] claude-opus-5-6
anthropic/claude-sonnet-4.5 anthropic/claude-4.5-sonnet-20250929
sonnet claude-sonnet-5-6
best claude-fable-5-2
gpt-5.5 gpt-5.5-2026-04-23
gpt-4 gpt-4-0613
gpt-4o-mini gpt-4o-mini-2024-07-18
gpt-6.2 gpt-6.2-sol
openai/gpt-oss-120b:free openai/gpt-oss-120b
gemini-flash-latest gemini-3.8-flash
gemini-2.0-flash gemini-2.0-flash-001
gemini-2.5-pro models/gemini-2.5-pro-preview-05-06
gemini-2.5-flash gemini-2.5-flash-preview-09-2025
gemini-3.1-pro-preview gemini-3.1-pro-preview-customtools
gemini-3.1-pro-preview-customtools gemini-3.1-pro-preview
grok-4 grok-4-0709
mistral-large-latest mistral-large-2411
llama3.3 llama3.3:latest
openrouter/auto openai/gpt-5.5
"""

OTHER = """
claude-fable-5-2 claude-opus-4-8
claude-sonnet-5-6 claude-sonnet-5
claude-sonnet-5 claude-sonnet-5-6
claude-opus-4 claude-opus-4-1-20250805
opus claude-sonnet-5-6
gpt-5.5 gpt-5.5-mini-2026-04-23
gpt-5.5-mini gpt-5.5
gpt-5.5 gpt-5.4-2026-03-05
gpt-4 gpt-4o
gpt-6.2-sol gpt-6.2-luna
gpt-oss-120b gpt-oss-20b
gemini-3.1-pro-preview gemini-3.8-flash
gemini-flash-latest gemini-3.5-flash-lite
grok-4 grok-4-fast-reasoning
qwen3:32b qwen3:8b
claude-sonnet-5-6 gpt-5.5
"""


def pairs(text):
    return [line.split() for line in text.strip().splitlines()]


def test_aliases_snapshots_and_respellings_are_the_same_model():
    assert [pair for pair in pairs(SAME) if not is_same_model(*pair)] == []


def test_another_version_size_or_maker_is_another_model():
    assert [pair for pair in pairs(OTHER) if is_same_model(*pair)] == []


@pytest.mark.parametrize(
    ("declared", "calls", "main", "models", "others"),
    [
        ("opus-5", "opus-5 haiku-5 opus-5", "opus-5", "opus-5", ""),
        ("opus-5", "opus-5 haiku-5>gpt-4", "opus-5", "opus-5 gpt-4", "gpt-4"),
        ("opus-5", "opus-5 opus-5>opus-4 opus-5", "opus-5", "opus-5 opus-4", "opus-4"),
        ("opus", "opus-5 opus-4", "opus-5 opus-4", "opus-5 opus-4", "opus-4"),
        ("opus-5", "opus-4", "opus-4", "opus-4", "opus-4"),
        ("team", "team>opus-5", "team", "opus-5", "opus-5"),
        ("auto", "pro-3 flash-3", "pro-3 flash-3", "pro-3 flash-3", ""),
    ],
    ids=["subagent", "its fallback", "rerouted", "alias", "swapped", "own name", "router"],
)
def test_which_models_did_the_work(declared, calls, main, models, others):
    names = [call.split(">") for call in calls.split()]
    made = [ModelCall(asked=each[0], model=each[-1]) for each in names]

    assert models_of(declared, made, main.split()) == (models.split(), others.split())
