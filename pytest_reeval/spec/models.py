"""Where a model's traffic goes, and with which key."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from pytest_reeval.spec.declared import Declared, must

Api = Literal["anthropic", "openai", "google", "typesafe", "cursor"]


@dataclass(frozen=True, kw_only=True)
class Route:
    """How the host reaches one model."""

    api: Api
    """The family of wire formats, which also says how the key is sent."""

    provider: str
    """The provider whose price list applies."""

    model: str
    """The name that is sent in requests."""

    base_url: str
    has_version: bool = False
    """True if `base_url` has a version of its own, such as `/api/paas/v4`, in place of `/v1`."""

    gateway: str = "direct"
    """The model gateway. All but `direct` take the key as a bearer token, whatever the API."""

    key_variable: str
    other_key_variable: str | None = None
    key_required: bool = True
    """False for a user's own `base_url`, where a local server needs no key."""

    @property
    def is_metered(self) -> bool:
        """False if the egress proxy cannot read the replies, so that no budget can limit them."""
        return self.api != "cursor"

    def url(self, path: str) -> str:
        """Return the URL for one of the API's own paths, such as `/v1/messages`."""
        return self.base_url + (path.removeprefix("/v1") if self.has_version else path)

    @property
    def key_variables(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.key_variable, self.other_key_variable)))

    def key(self, variables: Mapping[str, str]) -> str | None:
        return next(filter(None, map(variables.get, self.key_variables)), None)


_Rate = Annotated[float, Field(strict=True, ge=0), must("be dollars per million tokens")]


class Price(Declared):
    """Dollars per million tokens, for a model that the price list does not know."""

    input: _Rate
    output: _Rate
    cache_read: _Rate | None = None
    cache_write: _Rate | None = None
