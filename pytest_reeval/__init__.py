"""Evaluate coding agents with pytest.

Every pytest run on the machine imports this module, so each name is imported on first use.
The `reeval` command imports it before pytest could rewrite it: PYTEST_DONT_REWRITE
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

    from pytest_reeval.attempt.api.context import Attempt as Attempt
    from pytest_reeval.attempt.api.turn import Turn as Turn
    from pytest_reeval.attempt.evidence import ExecResult as ExecResult
    from pytest_reeval.attempt.evidence import Verdict as Verdict
    from pytest_reeval.common.errors import ReevalError as ReevalError
    from pytest_reeval.harness.agents.antigravity import Antigravity
    from pytest_reeval.harness.agents.claude_code import ClaudeCode
    from pytest_reeval.harness.agents.codex import Codex
    from pytest_reeval.harness.agents.copilot import Copilot
    from pytest_reeval.harness.agents.cursor import Cursor
    from pytest_reeval.harness.agents.gemini import Gemini
    from pytest_reeval.harness.agents.goose import Goose
    from pytest_reeval.harness.agents.grok_build import GrokBuild
    from pytest_reeval.harness.agents.opencode import OpenCode
    from pytest_reeval.harness.agents.pi import Pi
    from pytest_reeval.harness.custom.acp import Acp
    from pytest_reeval.harness.custom.agent_tools import AgentTools as AgentTools
    from pytest_reeval.harness.custom.agent_tools import McpTool as McpTool
    from pytest_reeval.harness.custom.command import CommandHarness
    from pytest_reeval.harness.custom.function import FunctionHarness
    from pytest_reeval.harness.custom.model import ModelHarness
    from pytest_reeval.harness.fake import FakeHarness
    from pytest_reeval.judge.options import FakeJudge
    from pytest_reeval.judge.questions import FakeAnalysis
    from pytest_reeval.sandbox.docker import Docker
    from pytest_reeval.sandbox.docker.podman import Podman
    from pytest_reeval.sandbox.fake import FakeSandbox
    from pytest_reeval.sandbox.local.bubblewrap import Bubblewrap
    from pytest_reeval.spec.environment import Environment as Environment
    from pytest_reeval.spec.environment import Layer as Layer
    from pytest_reeval.spec.environment import Setup as Setup
    from pytest_reeval.spec.files import Directory, File
    from pytest_reeval.spec.gateways import direct as direct
    from pytest_reeval.spec.gateways import openrouter as openrouter
    from pytest_reeval.spec.gateways import vercel as vercel
    from pytest_reeval.spec.mcp import mcp as mcp
    from pytest_reeval.spec.plugins import plugin as plugin
    from pytest_reeval.spec.secrets import Secret
    from pytest_reeval.spec.skills import skill as skill
    from pytest_reeval.spec.sources import Git

    # They take more forms than their fields hold, such as "90s" for a number of seconds.
    acp: Callable[..., Acp]
    antigravity: Callable[..., Antigravity]
    bubblewrap: Callable[..., Bubblewrap]
    claude_code: Callable[..., ClaudeCode]
    codex: Callable[..., Codex]
    command_harness: Callable[..., CommandHarness]
    copilot: Callable[..., Copilot]
    cursor: Callable[..., Cursor]
    directory: Callable[..., Directory]
    docker: Callable[..., Docker]
    fake_analysis: Callable[..., FakeAnalysis]
    fake_harness: Callable[..., FakeHarness]
    fake_judge: Callable[..., FakeJudge]
    fake_sandbox: Callable[..., FakeSandbox]
    file: Callable[..., File]
    function_harness: Callable[..., FunctionHarness]
    gemini: Callable[..., Gemini]
    git: Callable[..., Git]
    goose: Callable[..., Goose]
    grok_build: Callable[..., GrokBuild]
    model_harness: Callable[..., ModelHarness]
    opencode: Callable[..., OpenCode]
    pi: Callable[..., Pi]
    podman: Callable[..., Podman]
    secret: Callable[..., Secret]

_HOMES = {
    "Attempt": "attempt.api.context:Attempt",
    "ExecResult": "attempt.evidence:ExecResult",
    "Verdict": "attempt.evidence:Verdict",
    "Turn": "attempt.api.turn:Turn",
    "ReevalError": "common.errors:ReevalError",
    "Environment": "spec.environment:Environment",
    "Layer": "spec.environment:Layer",
    "Setup": "spec.environment:Setup",
    "file": "spec.files:File",
    "directory": "spec.files:Directory",
    "git": "spec.sources:Git",
    "secret": "spec.secrets:Secret",
    "skill": "spec.skills:skill",
    "mcp": "spec.mcp:mcp",
    "plugin": "spec.plugins:plugin",
    "docker": "sandbox.docker:Docker",
    "podman": "sandbox.docker.podman:Podman",
    "bubblewrap": "sandbox.local.bubblewrap:Bubblewrap",
    "fake_sandbox": "sandbox.fake:FakeSandbox",
    "claude_code": "harness.agents.claude_code:ClaudeCode",
    "antigravity": "harness.agents.antigravity:Antigravity",
    "cursor": "harness.agents.cursor:Cursor",
    "grok_build": "harness.agents.grok_build:GrokBuild",
    "acp": "harness.custom.acp:Acp",
    "command_harness": "harness.custom.command:CommandHarness",
    "function_harness": "harness.custom.function:FunctionHarness",
    "model_harness": "harness.custom.model:ModelHarness",
    "AgentTools": "harness.custom.agent_tools:AgentTools",
    "McpTool": "harness.custom.agent_tools:McpTool",
    "copilot": "harness.agents.copilot:Copilot",
    "gemini": "harness.agents.gemini:Gemini",
    "goose": "harness.agents.goose:Goose",
    "codex": "harness.agents.codex:Codex",
    "opencode": "harness.agents.opencode:OpenCode",
    "pi": "harness.agents.pi:Pi",
    "fake_harness": "harness.fake:FakeHarness",
    "fake_judge": "judge.options:FakeJudge",
    "fake_analysis": "judge.questions:FakeAnalysis",
    "direct": "spec.gateways:direct",
    "openrouter": "spec.gateways:openrouter",
    "vercel": "spec.gateways:vercel",
}

__all__ = [
    "AgentTools",
    "Attempt",
    "Environment",
    "ExecResult",
    "Layer",
    "McpTool",
    "ReevalError",
    "Setup",
    "Turn",
    "Verdict",
    "acp",
    "antigravity",
    "bubblewrap",
    "claude_code",
    "codex",
    "command_harness",
    "copilot",
    "cursor",
    "direct",
    "directory",
    "docker",
    "fake_analysis",
    "fake_harness",
    "fake_judge",
    "fake_sandbox",
    "file",
    "function_harness",
    "gemini",
    "git",
    "goose",
    "grok_build",
    "mcp",
    "model_harness",
    "opencode",
    "openrouter",
    "pi",
    "plugin",
    "podman",
    "secret",
    "skill",
    "vercel",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, attribute = _HOMES[name].partition(":")
    return getattr(import_module(f"{__name__}.{module}"), attribute)


def __dir__() -> list[str]:
    return __all__
