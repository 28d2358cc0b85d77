"""A sandbox that is ready for an agent: furnished, set up, and wired to its gateway."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import TypedDict

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.host import Host, Trace
from pytest_reeval.egress.model_endpoint import ModelEndpoint
from pytest_reeval.egress.proxy import EgressProxy
from pytest_reeval.models.meter import Meter
from pytest_reeval.provision import setup
from pytest_reeval.provision.content.cache import digest
from pytest_reeval.provision.content.install import install
from pytest_reeval.provision.content.packed_files import deliver
from pytest_reeval.provision.engines import on_any, once_it_answers
from pytest_reeval.provision.prepare import Prepared, prepare, prepare_engine
from pytest_reeval.provision.recipe import Recipe
from pytest_reeval.provision.trust import trust
from pytest_reeval.provision.variables import SandboxVariables, proxy_variables
from pytest_reeval.sandbox.sandbox import Sandbox
from pytest_reeval.spec.layout import InstalledParts
from pytest_reeval.spec.models import Route

PROXY_PORT = 43128
"""The same on every private loopback, since a setup step may write it into a snapshot."""


class _Snapshot(TypedDict):
    image: str | None

    steps: int
    """How many setup steps have run in `image`."""

    log: str

    failure: str | None
    """Why the next step failed."""


class ReadySandbox:
    """The first site that needs a snapshot freezes its own sandbox after each step, and goes on."""

    image: str
    """What it started from, on its own engine."""

    sandbox: Sandbox
    proxy: EgressProxy
    installed: InstalledParts
    agent_env: dict[str, str]
    check_env: dict[str, str]

    port: int
    """The gateway's, on the sandbox's loopback."""

    def __init__(
        self,
        recipe: Recipe,
        host: Host,
        meter: Meter,
        trace: Trace,
        log: Callable[[str], None],
        keep: Callable[[str], Awaitable[None]],
        turn: int,
        engine: str,
    ) -> None:
        self.recipe = recipe
        self.host = recipe.on(host)
        self.engine = engine
        self.backend = recipe.per_engine[engine].backend
        self._turn = turn
        self._meter = meter
        self._trace = trace
        self._log = log
        self._keep = keep
        self._steps = setup.steps_of(recipe)
        self._steps_run = 0
        self._is_builder = False
        self._is_closed = False
        self._opened = AsyncExitStack()

    @classmethod
    async def open(
        cls,
        recipe: Recipe,
        host: Host,
        *,
        meter: Meter,
        trace: Trace,
        log: Callable[[str], None],
        keep: Callable[[str], Awaitable[None]],
        turn: int = 0,
    ) -> ReadySandbox:
        """`log` is given the text of setup.log, and `keep` each image that the run must discard.

        Sites with consecutive turns go to different engines.
        """

        async def open_on(engine: str) -> ReadySandbox:
            ready = cls(recipe, host, meter, trace, log, keep, turn, engine)
            try:
                await ready._provision(await prepare_engine(recipe.per_engine[engine], host))
            except BaseException:
                await ready.close()
                raise
            return ready

        await prepare(recipe, host)
        return await on_any(recipe, host, turn, open_on)

    async def another(
        self, recipe: Recipe | None = None, meter: Meter | None = None
    ) -> ReadySandbox:
        """A second site, by default from the same recipe, with nothing of what happened here."""
        return await self.open(
            recipe or self.recipe,
            self.host,
            meter=meter or self._meter,
            trace=self._trace,
            log=self._log,
            keep=self._keep,
            turn=self._turn,
        )

    def endpoint(self, route: Route) -> ModelEndpoint:
        return self.proxy.endpoint(route, self.port)

    def on_close(self, callback: Callable[[], object]) -> None:
        """Release what a harness holds for a whole conversation, when the site closes."""
        self._opened.callback(callback)

    async def close(self) -> None:
        self._is_closed = True
        await self._opened.aclose()

    async def _provision(self, prepared: Prepared) -> None:
        self.image, self._additions = prepared.image, prepared.additions
        shared = setup.shareable(self._steps, self.recipe, self.host)
        if self.backend.has_snapshots and (shared or prepared.is_big):
            await self._start_from_snapshot(prepared, shared)
        else:
            self._wire(seed=None)
            await self._start(prepared, snapshot=None)
        for step in self._steps[self._steps_run :]:
            await self._run(step, self._log)

    async def _start_from_snapshot(self, prepared: Prepared, shared: list[setup.SetupStep]) -> None:
        recipe = self.recipe
        key = digest(
            (prepared.image, prepared.digest, prepared.packed_files["archives"], self._steps),
            prepared.additions,
            (self.backend, recipe.variables, recipe.egress, recipe.layout),
        )
        # With one seed, a placeholder or a certificate that a step copies holds in every attempt.
        self._wire(await self.host.once(f"seed {key}", _new_seed))
        build = partial(self._build, prepared, shared)
        try:
            made = await once_it_answers(self.host, f"snapshot {key}", build)
        except ReevalError as error:
            if self._is_builder or error.code is not Code.SANDBOX_FAILED:
                raise
            # That another attempt's sandbox died says nothing about this one.
            made = _Snapshot(image=None, steps=0, log="", failure=None)
        if made["log"] and not self._is_builder:
            self._log(made["log"])
        if made["failure"]:
            raise ReevalError(Code.SETUP_FAILED, made["failure"])
        if not self._is_builder:
            self._steps_run = made["steps"]
            await self._start(prepared, made["image"])

    async def _build(self, prepared: Prepared, shared: list[setup.SetupStep]) -> _Snapshot:
        self._is_builder = True
        await self._start(prepared, snapshot=None)
        made = _Snapshot(image=None, steps=0, log="", failure=None)
        if not shared:
            made["image"] = await self._freeze()
        logged: list[str] = []

        def log(text: str) -> None:
            logged.append(text)
            self._log(text)

        for step in shared:
            try:
                await self._run(step, log)
            except ReevalError as error:
                if error.code is not Code.SETUP_FAILED:
                    raise
                return made | {"log": "".join(logged), "failure": error.message}
            if not await self._fits_a_snapshot():
                self._trace("env", f"{step.title} cannot be shared, so each attempt runs it")
                break
            image = await self._freeze()
            made = _Snapshot(image=image, steps=self._steps_run, log="".join(logged), failure=None)
        return made

    async def _fits_a_snapshot(self) -> bool:
        if await self.sandbox.has_orphans():
            return False
        sandbox = self.sandbox
        return sandbox.has_own_loopback or not await setup.depends_on_its_place(sandbox, self.port)

    async def _freeze(self) -> str:
        # It saves each attempt reading every file. But it also fixes which files are ignored.
        if self._steps_run == len(self._steps):
            await self.sandbox.mark()
        image = await self.sandbox.freeze()
        await self._keep(image)
        self._trace("env", f"snapshot taken after {self._steps_run} setup steps")
        return image

    async def _run(self, step: setup.SetupStep, log: Callable[[str], None]) -> None:
        self._trace("env", step.title)
        await setup.run_step(step, self.sandbox, self.proxy, self.check_env, log)
        self._steps_run += 1
        workspace = self.recipe.environment.workspace
        if (paths := await self._install()) and workspace and workspace.init:
            await setup.add_to_first_commit(self.sandbox, paths)

    async def _install(self) -> list[str]:
        layout, steps = self.recipe.layout, len(self._steps)
        return await install(self.sandbox, layout, self._additions, self._steps_run, steps)

    def _wire(self, seed: str | None) -> None:
        self.proxy = EgressProxy(
            policy=self.recipe.egress,
            routes=self.recipe.routes,
            variables=self.host.variables,
            meter=self._meter,
            trace=self._trace,
            seed=seed,
        )
        self._opened.push_async_callback(self.proxy.close)
        self._variables = SandboxVariables(self.recipe, self.host, self.proxy)

    async def _start(self, prepared: Prepared, snapshot: str | None) -> None:
        recipe, variables = self.recipe, self._variables
        spec = recipe.launch_spec(snapshot or prepared.image)
        self.sandbox = sandbox = await Sandbox.start(self.backend, spec, trace=self._trace)
        self._opened.push_async_callback(sandbox.close)
        if self._is_closed:
            # The attempt was cancelled, and `host.once` went on with the build.
            await self.close()
        port = PROXY_PORT if sandbox.has_own_loopback else 0
        self.port = await sandbox.listen(self.proxy.serve, port)

        authority = await asyncio.to_thread(self.proxy.trust) if variables.is_brokered else None
        trusted = await trust(sandbox, prepared.image, self.host, authority)
        network = proxy_variables(self.port) | trusted.variables
        self.agent_env = network | variables.for_agent
        self.check_env = network | variables.for_checks
        self.installed = variables.installed(prepared, sandbox.home, network)

        if snapshot:
            await sandbox.write(trusted.files)
            return
        await deliver(prepared.packed_files, sandbox, trusted.files, follow="folders")
        await self._install()
        if recipe.environment.workspace and recipe.environment.workspace.init:
            await setup.make_first_commit(sandbox)


async def _new_seed() -> str:
    return os.urandom(32).hex()
