"""Each model that a user is shown is one that its vendor still serves, at a price that we know."""

import re
from pathlib import Path
from typing import get_args

import pytest

from pytest_reeval.spec import default_models

ROOT = Path(__file__).parents[1]
NAME = re.compile(
    r"\b(?:claude-(?:sonnet|opus|haiku|fable|mythos|\d)|gpt-\d|gemini-[1-9]|(?<=openai/)o\d)"
    r"(?:[\w.-]*\w)?"
)


def names_in(*patterns):
    paths = (path for pattern in patterns for path in ROOT.glob(pattern) if path.is_file())
    found = {
        path.relative_to(ROOT).as_posix(): NAME.findall(path.read_text("utf-8", "replace"))
        for path in paths
        if not {".reeval", "__pycache__", "demo"} & set(path.relative_to(ROOT).parts)
    }
    return {path: names for path, names in found.items() if names}


def shown_names():
    pages = names_in("README.md", "docs/*.md", "docs/schemas/*", "examples/**/*")
    defaults = NAME.findall(Path(default_models.__file__).read_text("utf-8"))
    # In an attempt's id, its number follows the name.
    found = (re.sub(r"-run\d+$", "", name) for names in pages.values() for name in names)
    return sorted({*defaults, *found})


def served_by_anthropic():
    from anthropic._data.deprecated_models import DEPRECATED_MODELS
    from anthropic.types import Model

    return set(get_args(get_args(Model)[0])) - DEPRECATED_MODELS.keys()


def served_by_openai():
    from openai.types.shared import chat_model

    # Only the docstring after the type says which of its values are deprecated.
    _, deprecated = Path(chat_model.__file__).read_text("utf-8").split("Deprecated values:")
    return set(get_args(chat_model.ChatModel)) - set(re.findall(r'"([\w.-]+)"', deprecated))


def served_by_google():
    """Its SDK has no list of deprecations, so that is left to the price list."""
    from google.genai.interactions import Model

    return set(get_args(get_args(Model)[0]))


def problem(name):
    import genai_prices

    provider, served = "openai", served_by_openai
    if name.startswith("claude"):
        # Model gateways spell its version with a dot.
        provider, served, name = "anthropic", served_by_anthropic, name.replace(".", "-")
    elif name.startswith("gemini"):
        provider, served = "google", served_by_google
    if name not in served():
        return "its vendor's SDK lacks it, or deprecates it"
    price = genai_prices.calc_price(genai_prices.Usage(input_tokens=1), name, provider_id=provider)
    if price.model.deprecated:
        return "the price list deprecates it"
    return None if price.total_price else "it has no price"


@pytest.mark.parametrize("name", shown_names())
def test_a_model_that_users_are_shown_is_current(name):
    assert problem(name) is None


@pytest.mark.parametrize(
    "name", ["claude-sonnet-4-5", "claude-opus-4-5", "gpt-5", "gemini-1.5-pro"]
)
def test_a_retired_or_deprecated_model_is_noticed(name):
    assert NAME.findall(f"model: x/{name}.") == [name]
    assert problem(name)


def test_messages_and_init_take_their_models_from_one_place():
    files = names_in("pytest_reeval/**/*.py", "pytest_reeval/cli/starter/*")

    # These three name the models that their CLIs treat specially.
    assert files.keys() - {f"pytest_reeval/harness/{n}.py" for n in ("gemini", "goose", "pi")} == {
        "pytest_reeval/spec/default_models.py"
    }
