"""Starts a sandbox's services in order, waits until they are ready, and watches them."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import cast

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.host import Host, Trace
from pytest_reeval.common.text import one_line, tail
from pytest_reeval.egress.proxy import EgressProxy
from pytest_reeval.provision.content.recipe import ContentRecipe
from pytest_reeval.provision.services.declared import secrets_of
from pytest_reeval.provision.services.secret_references import with_values
from pytest_reeval.sandbox.sandbox import Sandbox
from pytest_reeval.spec.backend import SANDBOX_HOST, InstanceWithServices, ServiceSpec
from pytest_reeval.spec.values import show_seconds

MAX_RESTARTS = 5
"""How often a service that has a restart policy is started again while it is not yet ready."""

QUIET_SECONDS = 10
"""Some ports of an image never open, so each is waited for only this long after another."""

_MAX_PAUSE_SECONDS = 0.5
_CONNECT_SECONDS = 2
_CHECK_SECONDS = 30
_CHUNK_BYTES = 2**16


def host_names(specs: Iterable[ServiceSpec]) -> list[str]:
    return [name for spec in specs for name in (spec.name, *spec.aliases)]


def to_launch(
    specs: Sequence[ServiceSpec], recipe: ContentRecipe, host: Host, port: int
) -> tuple[ServiceSpec, ...]:
    """Give each service its secrets and, unless it sets them itself, the proxy variables."""
    secrets = secrets_of(*recipe.environment.services.values())
    specs = [with_values(spec, secrets, host.variables) for spec in specs]
    proxy = f"http://{SANDBOX_HOST}:{port}"
    direct = ",".join(["localhost", "127.0.0.1", "::1", "0.0.0.0", *host_names(specs)])
    upper = {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy, "NO_PROXY": direct}
    variables = upper | {name.lower(): value for name, value in upper.items()}
    return tuple(
        spec if spec.is_on_host_network else replace(spec, env={**variables, **spec.env})
        for spec in specs
    )


class RunningServices:
    """The services of one sandbox. Without any, no method costs anything."""

    def __init__(
        self, specs: Sequence[ServiceSpec], sandbox: Sandbox, proxy: EgressProxy, trace: Trace
    ) -> None:
        self.stopped: dict[str, int] = {}
        """The exit code of each service that should have been running at the last `look`."""

        self._all = specs
        self._specs = {spec.name: spec for spec in specs if not spec.is_sandbox}
        self._sandbox = sandbox
        self._proxy = proxy
        self._trace = trace
        self._proxy_connections = 0
        self._started = {name: asyncio.Event() for name in self._specs}
        self._ready = {name: asyncio.Event() for name in self._specs}
        if specs:
            self._containers = cast(InstanceWithServices, sandbox.instance).services

    async def serve_proxy(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Pass a connection to the egress proxy, and count it as one that reached no service."""
        self._proxy_connections += 1
        await self._proxy.serve(reader, writer)

    async def start(self, proxy_port: int, log: Callable[[str], None]) -> None:
        """Return once every service is ready. If one fails, `log` receives the logs of all."""
        if not self._specs:
            return
        await self._containers.create()
        for spec in self._all:
            if address := self._containers.addresses.get(spec.name):
                connect = partial(self._sandbox.connect, address="" if spec.is_sandbox else address)
                for name in host_names([spec]):
                    self._proxy.add_service(name, connect)
        if address := self._containers.sandbox_address:
            await self._sandbox.listen(self.serve_proxy, proxy_port, address)
        tasks = [asyncio.create_task(self._bring_up(spec)) for spec in self._specs.values()]
        try:
            await asyncio.gather(*tasks)
            await self._publish(proxy_port)
        except ReevalError:
            await self.write_logs(log)
            raise
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def require_running(self, log: Callable[[str], None]) -> None:
        """Raise if a service has stopped, so that no agent is paid to work without it."""
        await self.look()
        for name, code in self.stopped.items():
            await self.write_logs(log)
            raise await self._failure(name, f"exited {code} before the agent began")

    async def look(self) -> None:
        """Update `stopped`."""
        servers = [spec for spec in self._specs.values() if not spec.is_job]
        codes = await asyncio.gather(*(self._containers.exit_code(each.name) for each in servers))
        self.stopped = {
            spec.name: code
            for spec, code in zip(servers, codes, strict=True)
            # One that never had to listen or pass a check may be a job that nothing waits for.
            if code is not None and (code or spec.ready_ports or spec.check)
        }

    async def logs(self) -> dict[str, str]:
        texts = await asyncio.gather(*(self._containers.log(name) for name in self._specs))
        return dict(zip(self._specs, texts, strict=True))

    async def contacts(self) -> int:
        """Return a number that changes whenever something in the sandbox contacts a service.

        It also changes for other connections that do not go to the egress proxy, which errs on
        the safe side. The kernel's counters need no help from a service's image.
        """
        if not self._specs:
            return 0
        table = (await self._sandbox.read("/proc/net/snmp") or b"").decode().splitlines()
        counts = {
            f"{names.split()[0]}{name}": value
            for names, values in zip(table[::2], table[1::2], strict=False)
            for name, value in zip(names.split(), values.split(), strict=False)
        }
        if not {"Tcp:ActiveOpens", "Udp:InDatagrams"} <= counts.keys():
            return time.monotonic_ns()
        opened = int(counts["Tcp:ActiveOpens"]) + int(counts["Udp:InDatagrams"])
        return opened - self._proxy_connections

    async def _bring_up(self, spec: ServiceSpec) -> None:
        for name, state in spec.depends_on.items():
            if name in self._specs:
                await (self._started if state == "started" else self._ready)[name].wait()
        began, waiting_for = time.monotonic(), ["it was still starting"]
        try:
            async with asyncio.timeout(spec.timeout):
                for restarts in range(MAX_RESTARTS + 1):
                    await self._containers.start(spec.name)
                    code = await self._until_ready(spec, waiting_for)
                    if code is None:
                        break
                    if not spec.restarts or restarts == MAX_RESTARTS:
                        raise await self._failure(spec.name, f"exited {code} before it was ready")
                    await asyncio.sleep(0.1 * 2**restarts)
        except TimeoutError:
            problem = f"was not ready within {show_seconds(spec.timeout)}, as {waiting_for[0]}"
            raise await self._failure(spec.name, problem) from None
        self._started[spec.name].set()
        self._ready[spec.name].set()
        self._trace("env", f"service {spec.name} ready in {show_seconds(time.monotonic() - began)}")

    async def _until_ready(self, spec: ServiceSpec, waiting_for: list[str]) -> int | None:
        """Return None once it is ready, or its exit code. `waiting_for` says what it lacks."""
        closed, last_opened, pause = set(spec.ready_ports or ()), None, 0.02
        while True:
            for port in [port for port in closed if await self._listens(spec, port)]:
                closed.remove(port)
                last_opened = time.monotonic()
            is_quiet = last_opened and (
                spec.check or time.monotonic() - last_opened > QUIET_SECONDS
            )
            if closed and not is_quiet:
                waiting_for[0] = (
                    f"nothing listens on port {' or '.join(map(str, sorted(closed)))} of its "
                    "address. Name the right port in ready, or under expose in a Compose file"
                )
            else:
                # A check may pass only after the work of a service that waits for this to start.
                self._started[spec.name].set()
                if not (lack := await self._lack(spec)):
                    return None
                waiting_for[0] = lack
            if (code := await self._containers.exit_code(spec.name)) is not None:
                return None if spec.is_job and code == 0 else code
            await asyncio.sleep(pause := min(pause * 1.5, _MAX_PAUSE_SECONDS))

    async def _lack(self, spec: ServiceSpec) -> str | None:
        """Return why a service that listens is not ready."""
        if spec.is_job:
            return "it had not exited. Raise timeout if it needs longer"
        if not spec.check:
            return None
        with suppress(TimeoutError):
            async with asyncio.timeout(_CHECK_SECONDS):
                code, output = await self._containers.exec(spec.name, spec.check)
                said = f" ({one_line(output)})" if output.strip() else ""
                return f"its check exited {code}{said}" if code else None
        return "its check did not end"

    async def _listens(self, spec: ServiceSpec, port: int) -> bool:
        # Some servers listen on loopback alone while they initialise themselves.
        address = self._containers.addresses[spec.name]
        with suppress(ConnectionRefusedError, TimeoutError):
            async with asyncio.timeout(_CONNECT_SECONDS):
                (await self._sandbox.connect(port, address))[1].close()
                return True
        return False

    async def _publish(self, proxy_port: int) -> None:
        """Make `localhost` lead to each published port, as it does on a developer's machine."""
        addresses = self._containers.addresses
        own = {port for spec in self._all if spec.is_sandbox for port in spec.ready_ports or ()}
        for spec in (spec for spec in self._specs.values() if spec.name in addresses):
            for published, port in spec.published.items():
                if int(published) not in (*own, proxy_port, 0):
                    # It is taken if a service listens there itself.
                    with suppress(ReevalError):
                        forward = partial(self._forward, addresses[spec.name], port)
                        await self._sandbox.listen(forward, int(published))

    async def _forward(
        self, address: str, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with suppress(OSError, ReevalError):
            from_service, to_service = await self._sandbox.connect(port, address)
            with closing(to_service):
                await asyncio.gather(_copy(reader, to_service), _copy(from_service, writer))

    async def write_logs(self, log: Callable[[str], None]) -> None:
        for name, text in (await self.logs()).items():
            log(f"--- the log of the service {name}\n{text}\n")

    async def _failure(self, name: str, problem: str) -> ReevalError:
        log = await self._containers.log(name)
        ending = f"Its log ends:\n{tail(log)}" if log.strip() else "Its log is empty."
        return ReevalError(Code.SERVICE_FAILED, f"the service {name} {problem}. {ending}")


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(_CHUNK_BYTES):
            writer.write(data)
            await writer.drain()
    with suppress(OSError):
        writer.write_eof()
