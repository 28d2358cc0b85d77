"""Which models did an agent's work, and which of them are not the one that was asked for."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_reeval.models.calls import ModelCall

_ROUTER = re.compile(r"(.*/)?(auto\b.*|opusplan.*)")
"""Names that leave the choice of a model for each request to the agent or to a gateway."""

_PREFIX_OR_SUFFIX = re.compile(
    r"^.*/|^([a-z-]+\.)+(?=[a-z])|\[.*|(-v\d+)?:(\d+|[a-z]+)$"
    r"|[-@_](\d{8}|\d{4}(-\d\d-\d\d)?|\d\d-\d{4}|0\d\d|(0\d|1[0-2])-\d\d)(?![\d.b])"
)
"""What surrounds a model's name: a maker or a region, an option, or a snapshot's date or number."""

_NUMBER = re.compile(r"\d+(?:[a-z]\b)?")
"""A part of a version or a size, as in "gpt-4o" and "qwen3:32b"."""

_ALIASES = {"latest", "preview", "exp", "default", "best", "customtools"}
_SIZES = {"mini", "nano", "lite", "flash", "pro", "max", "fast", "codex", "terra", "luna"}
"""Adding one of these words to a name makes it the name of another model."""


def is_same_model(asked: str, served: str) -> bool:
    """Return whether `served` is the model asked for, a snapshot of it, or what its alias means."""
    if _ROUTER.fullmatch(asked):
        return True
    (words, version), (its_words, its_version) = _parts(asked), _parts(served)
    if not (words or version):
        return True
    is_of_its_kind = words <= its_words and _SIZES.isdisjoint(its_words - words)
    return is_of_its_kind and (not version or version == its_version)


def models_of(
    declared: str, calls: Sequence[ModelCall], main: Collection[str]
) -> tuple[list[str], list[str]]:
    """Return the models that did the work, and those of them that replaced the declared one.

    `calls` are the answered calls, without side requests. `main` names the models of the agent's
    own conversation. A subagent is often given another model on purpose, so its calls count only if
    they were rerouted.
    """
    named = [(call.asked or declared, call.model or call.asked or declared) for call in calls]
    if named and not _ROUTER.fullmatch(declared) and is_same_model(declared, named[0][0]):
        # "sonnet" is whichever Sonnet the agent asks for first, and not the one it falls back to.
        declared = named[0][0]
    models = {
        served: None
        for asked, served in dict.fromkeys(named)
        if asked in main or served in main or asked == declared or not is_same_model(asked, served)
    }
    return list(models), [name for name in models if not is_same_model(declared, name)]


def _parts(name: str) -> tuple[set[str], list[str]]:
    """Split a name into its words and its version numbers.

    The order of the words and the separators are ignored, because gateways respell names.
    """
    bare = _PREFIX_OR_SUFFIX.sub("", _PREFIX_OR_SUFFIX.sub("", name.lower()))
    version = _NUMBER.findall(bare)
    if version[1:] == ["0"]:
        version.pop()
    return set(re.findall(r"[a-z]+", _NUMBER.sub(" ", bare))) - _ALIASES, version
