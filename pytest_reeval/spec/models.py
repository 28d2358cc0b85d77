"""Where a model's traffic goes, and with which key."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from pytest_reeval.spec.declared import Declared, must

Api = Literal["anthropic", "openai", "google"]


@dataclass(frozen=True, kw_only=True)
class Route:
    """One model, as the host reaches it."""

    api: Api
    """The family of wire formats, which also says how the key is sent."""

    provider: str
    """Whose price list applies."""

    model: str
    """The name that is sent in requests."""

    base_url: str
    """Without a version: `/v1/messages` and the like are added to it."""

    key_variable: str
    key_required: bool = True
    """False for a user's own `base_url`, where a local server needs no key."""


_Rate = Annotated[float, Field(strict=True, ge=0), must("be dollars per million tokens")]


class Price(Declared):
    """Dollars per million tokens, for a model that the price list does not know."""

    input: _Rate
    output: _Rate
    cache_read: _Rate | None = None
    cache_write: _Rate | None = None
