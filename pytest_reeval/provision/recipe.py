"""Everything that decides what a sandbox holds when the agent starts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.host import Host
from pytest_reeval.provision.content.cache import digest
from pytest_reeval.provision.environment_files import Contents
from pytest_reeval.provision.problems import about
from pytest_reeval.spec.backend import Backend, ImageLayer, LaunchSpec
from pytest_reeval.spec.egress import Egress
from pytest_reeval.spec.environment import Environment
from pytest_reeval.spec.layout import Layout, Transport
from pytest_reeval.spec.models import Route
from pytest_reeval.spec.secrets import Secret


@dataclass(frozen=True)
class Recipe:
    environment: Environment
    backend: Backend
    layout: Layout
    harness_name: str
    harness_layers: tuple[ImageLayer, ...]
    routes: tuple[Route, ...]

    env: Mapping[str, str | Secret]
    """The variables of the config and the markers. The environment's own win."""

    egress: Egress

    eval_files: Sequence[Path] = ()
    """The project's evals, which are left out of a workspace that would hold them."""

    @cached_property
    def variables(self) -> dict[str, str | Secret]:
        return {**self.env, **self.environment.env}

    @cached_property
    def agent_variables(self) -> set[str]:
        return {
            name
            for name, value in self.variables.items()
            if isinstance(value, str) or value.to == "agent"
        }

    @cached_property
    def key(self) -> str:
        """Equal, in every process of a run, for recipes that are prepared the same way."""
        return digest(self.contents_key, self.backend, self.harness_layers)

    @cached_property
    def contents_key(self) -> str:
        """The same for recipes that put the same files in a sandbox, wherever it runs."""
        return digest(
            (self.environment.name, self.environment.layers, self.env, self.egress),
            (self.layout, self.harness_name, self.eval_files),
        )

    @cached_property
    def per_engine(self) -> dict[str, Recipe]:
        backends = self.backend.per_engine().items()
        return {engine: replace(self, backend=backend) for engine, backend in backends}

    @property
    def restricts_egress(self) -> bool:
        return self.egress.is_restricted

    def launch_spec(self, image: str) -> LaunchSpec:
        return LaunchSpec(image, network=self.egress.mode == "allow-all")

    def check(self) -> list[str]:
        """Refuse what is wrong without a network, an engine or a key. Returns notes."""
        environment = self.environment
        if self.restricts_egress and not self.backend.isolated:
            raise ReevalError(
                Code.UNSUPPORTED,
                f'the {self.backend.name} sandbox cannot enforce egress "{self.egress.mode}": '
                "use docker(), or leave egress out",
            )
        with about(f"environment {environment.name}"):
            # The image does not exist yet, and has no bearing on what the backend can honour.
            self.launch_spec(image="").check(self.backend.name, self.backend.launch_fields)
            for skill in environment.skills:
                self.skills_folder(skill.placement)
            for name, server in environment.mcp.items():
                transport = "stdio" if server.kind == "mock" else server.kind
                self.require_transport(transport, f'the MCP server "{name}"')
            for plugin in environment.plugins:
                what = f'{plugin.called}("{plugin.address}")'
                if not self.layout.plugin_parts:
                    raise self._cannot(f"load plugins, such as {what}")
                if plugin.build and not self.backend.isolated:
                    problem = f"{what} has a build, which runs in an image layer: use docker()"
                    raise ReevalError(Code.UNSUPPORTED, problem)
            notes = Contents(self, fetched={}).notes
        exposed = dict.fromkeys(secret.variable for secret in self.secrets() if secret.expose)
        return notes + [
            f"{name} is in the sandbox as its real value. With hosts=[...] it would stay outside."
            for name in exposed
        ]

    def secrets(self) -> list[Secret]:
        environment = self.environment
        found = [value for value in self.variables.values() if isinstance(value, Secret)]
        found += [secret for server in environment.mcp.values() for secret in server.secrets]
        for part in (environment.workspace, *environment.skills, *environment.plugins):
            # Optional, since a commit that was fetched before needs no token.
            if token := getattr(part, "token", None):
                found.append(Secret(name=token, optional=True))
        return found

    def on(self, host: Host) -> Host:
        """The host, told which secrets this recipe has, and which of them its agent may see."""
        secrets = self.secrets()
        return replace(
            host,
            declared=host.declared | {secret.variable for secret in secrets},
            exposed=frozenset(s.variable for s in secrets if s.expose and s.to == "agent"),
        )

    def rules_file(self) -> str:
        if not self.layout.rules:
            raise self._cannot("load rules")
        return self.layout.rules

    def skills_folder(self, placement: str) -> str:
        in_home = placement == "harness"
        folder = self.layout.home_skills if in_home else self.layout.workspace_skills
        if not folder:
            raise self._cannot(f'load skills with placement="{placement}"')
        return folder

    def require_transport(self, transport: Transport, server: str) -> None:
        if transport not in self.layout.transports:
            raise self._cannot(f"connect to {server} over {transport}")

    def _cannot(self, what: str) -> ReevalError:
        fix = "Leave that out of this cell, or use another harness."
        return ReevalError(Code.UNSUPPORTED, f"{self.harness_name} cannot {what}. {fix}")
