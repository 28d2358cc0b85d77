"""The variables that send a sandbox's HTTP clients through the egress proxy.

Most clients follow HTTPS_PROXY. Java reads system properties instead, and an older Node reads
nothing, so both are given options.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pytest_reeval.provision.trust import TrustSettings
from pytest_reeval.sandbox.sandbox import Sandbox

# Every JVM would read JAVA_TOOL_OPTIONS, but it would also say so on stderr, where checks look.
# Each tool reads two of these, so it still works after `MAVEN_OPTS=-Xmx2g mvn test`.
_JAVA_VARIABLES = ("JAVA_OPTS", "GRADLE_OPTS", "MAVEN_OPTS", "MAVEN_DEBUG_OPTS")
_NODE_VARIABLE = "NODE_OPTIONS"
_OPTION_VARIABLES = (*_JAVA_VARIABLES, _NODE_VARIABLE)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_TRUST_STORE = "-Djavax.net.ssl.trustStore"
_NODES_WITH_SCRIPT = range(18, 24)
_NODE_SCRIPT = "/tmp/.reeval-proxy-fetch.cjs"
"""Node does not start without it, and other users may not be able to read the home folder."""

_PROBE = (
    "printf '%s\\0' "
    + " ".join(f'"${name}"' for name in _OPTION_VARIABLES)
    + "; command -v node >/dev/null && node --version"
)

# For each image: its own values of those variables, and its Node's major version or 0.
_known: dict[str, tuple[dict[str, str], int]] = {}


@dataclass(frozen=True)
class ClientSettings:
    files: Mapping[str, bytes]
    _variables: Mapping[str, str]
    _options: Mapping[str, list[str]]
    _of_image: Mapping[str, str]

    @classmethod
    async def of(
        cls,
        sandbox: Sandbox,
        image: str,
        proxy: Mapping[str, str],
        trusted: TrustSettings,
        *,
        can_go_direct: bool,
    ) -> ClientSettings:
        """Return the settings that go with the `proxy` variables.

        With `can_go_direct`, a client that ignores those variables works as it is.
        """
        files, options = dict(trusted.files), dict[str, list[str]]()
        if can_go_direct:
            return cls(files, {**proxy, **trusted.variables}, options, {})
        if image not in _known:
            _known[image] = await _probe(sandbox)
        of_image, node = _known[image]
        options |= dict.fromkeys(_JAVA_VARIABLES, _java_options(proxy, trusted.java_store))
        if sandbox.has_own_loopback and node in _NODES_WITH_SCRIPT:
            files[_NODE_SCRIPT] = Path(__file__).with_name("proxy_fetch.cjs").read_bytes()
            options[_NODE_VARIABLE] = [f"--require={_NODE_SCRIPT}"]
        return cls(files, {**proxy, **trusted.variables}, options, of_image)

    def with_declared(self, declared: Mapping[str, str]) -> dict[str, str]:
        """Return a command's variables. Options that it or the image has are kept, and win."""
        variables, theirs = {**self._variables, **declared}, {**self._of_image, **declared}
        has_store = any(_TRUST_STORE in theirs.get(name, "") for name in _JAVA_VARIABLES)
        for name, options in self._options.items():
            ours = [it for it in options if not (has_store and it.startswith(_TRUST_STORE))]
            variables[name] = " ".join([*ours, theirs.get(name, "")]).rstrip()
        return variables


async def _probe(sandbox: Sandbox) -> tuple[dict[str, str], int]:
    done = await sandbox.exec(["sh", "-c", _PROBE], timeout=30)
    *values, version = done.stdout.decode(errors="replace").split("\0")
    major = re.match(r"v(\d+)", version)
    return dict(zip(_OPTION_VARIABLES, values, strict=False)), int(major[1]) if major else 0


def _java_options(proxy: Mapping[str, str], store: str | None) -> list[str]:
    host, _, port = proxy["HTTPS_PROXY"].removeprefix("http://").partition(":")
    options = [
        *(f"-Dhttp.proxyHost={host}", f"-Dhttp.proxyPort={port}"),
        *(f"-Dhttps.proxyHost={host}", f"-Dhttps.proxyPort={port}"),
        # Maven reads those properties only when told to, under one name in 3.9 and another in 4.
        "-Daether.connector.http.useSystemProperties=true",
        "-Daether.transport.apache.useSystemProperties=true",
    ]
    # Java leaves out loopback by itself.
    if direct := [name for name in proxy["NO_PROXY"].split(",") if name not in _LOOPBACK]:
        options.append(f"-Dhttp.nonProxyHosts={'|'.join(direct)}")
    # The tools split these variables at spaces, whatever the quotes.
    if store and " " not in store:
        options.append(f"{_TRUST_STORE}={store}")
    return options
