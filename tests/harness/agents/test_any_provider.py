import pytest

from pytest_reeval import direct, openrouter, vercel
from pytest_reeval.common.errors import ReevalError
from pytest_reeval.harness.agents.any_provider import AnyProviderHarness


class Agent(AnyProviderHarness):
    kind: str = "agent"
    version: str = "1.0.0"

    def command(self, setting):
        raise NotImplementedError


LOCAL = "http://127.0.0.1:11434/v1"


@pytest.mark.parametrize(
    ("model", "base_url", "gateway", "wire", "sent"),
    [
        ("anthropic/claude-sonnet-4-5", None, direct(), "anthropic", "claude-sonnet-4-5"),
        ("openai/gpt-5.5", None, direct(), "responses", "gpt-5.5"),
        ("google/gemini-2.5-pro", None, direct(), "google", "gemini-2.5-pro"),
        ("xai/grok-4", None, direct(), "chat", "grok-4"),
        ("anthropic/claude-haiku-4-5", None, vercel(), "anthropic", "anthropic/claude-haiku-4.5"),
        ("openai/gpt-5.5", None, openrouter(), "chat", "openai/gpt-5.5"),
        ("google/gemini-2.5-pro", None, openrouter(), "chat", "google/gemini-2.5-pro"),
        ("qwen3:8b", LOCAL, direct(), "chat", "qwen3:8b"),
        ("vllm/Qwen/Qwen3-8B", LOCAL, direct(), "chat", "Qwen/Qwen3-8B"),
        ("openai/gpt-5.5", LOCAL, direct(), "responses", "gpt-5.5"),
        ("google/gemini-2.5-pro", LOCAL, direct(), "google", "gemini-2.5-pro"),
    ],
)
def test_a_model_is_called_in_its_providers_format(model, base_url, gateway, wire, sent):
    agent = Agent(model, base_url=base_url)

    (route,) = agent.routes([gateway])

    assert (agent.wire(route), route.model) == (wire, sent)


def test_a_bare_name_needs_a_base_url():
    with pytest.raises(ReevalError, match=r'needs a model such as "anthropic/.*", or a base_url'):
        Agent("claude-sonnet-4-5")
