"""Finds a Docker engine's address as the docker command does."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_reeval.common.errors import Code, ReevalError

if TYPE_CHECKING:
    from docker.tls import TLSConfig

DEFAULT_ADDRESS = "unix:///var/run/docker.sock"


class EngineAddress(NamedTuple):
    address: str
    tls: TLSConfig | None = None


def find(host: str | None) -> EngineAddress:
    """Resolve an address or a context's name.

    The SDK's errors for bad certificates pass through.
    """
    if host and ":" in host:
        return _at(host)
    variable = os.environ.get("DOCKER_HOST")
    name = host or ("default" if variable else _current_context())
    return _at(variable or DEFAULT_ADDRESS) if name == "default" else _of_context(name)


def _at(address: str) -> EngineAddress:
    from docker.utils import kwargs_from_env

    return EngineAddress(address, kwargs_from_env().get("tls") if _is_tcp(address) else None)


def _current_context() -> str:
    from docker.utils.config import load_general_config

    config: dict[str, Any] = load_general_config()
    return os.environ.get("DOCKER_CONTEXT") or config.get("currentContext") or "default"


def _of_context(name: str) -> EngineAddress:
    """Read a context from its files.

    The SDK's reader misses contexts without a config.json, and TLS without all three files.
    """
    from docker.tls import TLSConfig

    contexts = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "contexts")
    id = hashlib.sha256(name.encode()).hexdigest()
    meta = contexts / "meta" / id / "meta.json"
    try:
        settings = json.loads(meta.read_bytes())["Endpoints"]["docker"]
        address = settings.get("Host") or DEFAULT_ADDRESS
    except FileNotFoundError:
        message = (
            f"the Docker context {name} does not exist. Choose one from `docker context ls`, "
            "or give an address that starts with unix://, tcp:// or ssh://."
        )
        raise ReevalError(Code.ENGINE_UNAVAILABLE, message) from None
    except (OSError, ValueError, LookupError, TypeError):
        message = f"the Docker context {name} cannot be read from {meta}. Create it again."
        raise ReevalError(Code.ENGINE_UNAVAILABLE, message) from None
    files = {path.stem: str(path) for path in (contexts / "tls" / id / "docker").glob("*.pem")}
    verify = not settings.get("SkipTLSVerify")
    if not _is_tcp(address) or (verify and not files):
        return EngineAddress(address)
    own = (files["cert"], files["key"]) if files.keys() >= {"cert", "key"} else None
    return EngineAddress(address, TLSConfig(own, files.get("ca"), verify))


def _is_tcp(address: str) -> bool:
    return not address.startswith(("unix:", "ssh:"))
