"""Codex."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, ClassVar, Literal

import tomli_w
from pydantic.alias_generators import to_snake

from pytest_reeval.harness.activity import mcp_tool
from pytest_reeval.harness.cli import CliHarness, Command, Setting, Version
from pytest_reeval.harness.json_lines import Lines, parse_object
from pytest_reeval.harness.reader import Canonical, Json, Reader, text_of
from pytest_reeval.harness.transcript import Message, Reasoning, Retry, Transcript
from pytest_reeval.spec.layout import Layout, Server
from pytest_reeval.spec.usage import Usage

if TYPE_CHECKING:
    from pytest_reeval.sandbox.sandbox import Sandbox


class CodexReader(Reader):
    tools: ClassVar[Mapping[str, Canonical]] = {
        "exec_command": Canonical("shell"),
        "spawn_agent": Canonical("agent"),
        "update_plan": Canonical("todo"),
    }
    usage_is_cumulative = True

    def __init__(self, transcript: Transcript, workspace: str, servers: Iterable[str]) -> None:
        super().__init__(transcript, workspace, servers)
        self._begun: set[str] = set()
        self._subagents: dict[str, str] = {}
        """For each thread, the first call of this turn that addressed it."""

    def read(self, event: Json) -> None:
        match event["type"]:
            case "thread.started":
                self.session_id = event["thread_id"]
            case "item.started" | "item.completed":
                self._read_item(event["item"], done=event["type"] == "item.completed")
            case "error" if event["message"].startswith("Reconnecting"):
                self.transcript.add(Retry(event["message"]))
            case "error":
                self.error = event["message"]
            case "turn.failed":
                self.fail(event["error"]["message"])
            case "turn.completed":
                self.finished, self.error = True, None
                self.usage = _usage(event["usage"])
            case "turn.started" | "item.updated":
                pass
            case _:
                self.keep(event)

    async def look_back(self, sandbox: Sandbox) -> None:
        """What a subagent does is only in its thread's own file."""
        if not (self._subagents and self.session_id):
            return
        main = await _recorded(sandbox, self.session_id)
        turn = [entry for entry in main if entry["payload"].get("type") == "task_started"][-1]
        seen = {self.session_id}
        while thread := next((each for each in self._subagents if each not in seen), None):
            seen.add(thread)
            entries, parent = await _recorded(sandbox, thread), self._subagents[thread]
            with self.beneath(parent):
                for item in _items(entries, since=turn["timestamp"]):
                    self._read_item(item, done=True, parent=parent)

    def _read_item(self, item: Json, *, done: bool, parent: str | None = None) -> None:
        ok = item.get("status", "completed") == "completed"

        def call(
            native: str, input: Json, output: str = "", means: str = "", part: str = ""
        ) -> None:
            id = item["id"] + part
            if id not in self._begun:
                self._begun.add(id)
                self.call(id, native, input, parent, means=means)
            if done:
                self.transcript.finish(id, output, ok=ok)

        match item["type"]:
            case "command_execution":
                input = {"command": _unwrapped(item["command"])}
                call("exec_command", input, item.get("aggregated_output", ""))
            case "mcp_tool_call":
                name, error = mcp_tool(item["server"], item["tool"]), item.get("error")
                output = (
                    error["message"] if error else text_of((item["result"] or {}).get("content"))
                )
                call(name, item["arguments"] or {}, output)
            case "collab_tool_call":
                call(item["tool"], {"prompt": item["prompt"]} if item.get("prompt") else {})
                for thread in item["receiver_thread_ids"]:
                    self._subagents.setdefault(thread, item["id"])
            case _ if not done:
                pass
            case "agent_message":
                self.transcript.add(Message(item["text"], parent))
            case "reasoning":
                self.transcript.add(Reasoning(item["text"], parent))
            case "todo_list":
                call("update_plan", {"items": item["items"]})
            case "web_search" if url := (item.get("action") or {}).get("url"):
                call("web_search", {"url": url}, means="web_fetch")
            case "web_search":
                call("web_search", {"query": item["query"]})
            case "file_change":
                for number, change in enumerate(item["changes"]):
                    tool = "write" if change["kind"] == "add" else "edit"
                    call("apply_patch", {"path": change["path"]}, means=tool, part=f".{number}")
            case _:
                self.keep(item)


class Codex(CliHarness):
    """OpenAI's Codex CLI, with `OPENAI_API_KEY`. A `base_url` must serve the Responses API.

    It reads and searches files in its shell, and does not report what a patch wrote. Its web search
    runs at the provider, whatever the egress policy. It is shown the descriptions of skills, which
    by default it is not. An MCP server that does not start is an infra error.
    """

    kind: Literal["codex"] = "codex"
    version: Version = "0.177.4"
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    package = "@openai/codex"
    provider = "openai"
    apis = ("openai",)
    reader = CodexReader
    unreported = frozenset({"read", "glob", "grep"})
    layout = Layout(
        rules="AGENTS.md",
        rules_order=("AGENTS.override.md", "AGENTS.md"),
        rules_setting=(
            "project_doc_fallback_filenames",
            ".codex/config.toml",
            "~/.codex/config.toml",
        ),
        rules_limit=32 * 1024,
        home_skills="~/.agents/skills",
        workspace_skills=".agents/skills",
        other_skills=(".codex/skills", "~/.codex/skills"),
        nests_skills=True,
        transports=frozenset({"stdio", "http"}),
        plugin_parts=frozenset({"skills", "mcp"}),
    )

    def command(self, setting: Setting) -> Command:
        # A profile leaves config.toml to the environment.
        argv = ["codex", "exec", "--profile=reeval"]
        argv += ["resume", setting.session_id] if setting.resume else []
        argv += ["--json", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"]
        argv += ["--trust", f"--model={setting.route.model}", "-"]
        provider = {"name": "reeval", "base_url": f"{setting.url}/v1", "env_key": "CODEX_API_KEY"}
        servers = setting.loadout.servers
        config: Json = {
            "model_provider": "reeval",
            "model_providers": {"reeval": provider},
            "check_for_update_on_startup": False,
            "analytics": {"enabled": False},
            "features": {"plugins": False, "omit_skill_descriptions": False},
            "mcp_servers": {name: _configure(server) for name, server in servers.items()},
        }
        if (added := setting.loadout.rules_size) and (limit := self.layout.rules_limit):
            # Or else the rules that were added would push out the project's, or be cut off.
            config["project_doc_max_bytes"] = limit + added
        if self.effort:
            config["model_reasoning_effort"] = self.effort
        files = {"~/.codex/reeval.config.toml": tomli_w.dumps(config)}
        return Command(argv, {"CODEX_API_KEY": setting.key}, files)


def _configure(server: Server) -> Json:
    where: Json = {"url": server.url, "http_headers": dict(server.headers)}
    if server.transport == "stdio":
        where = {"command": server.command, "args": server.args, "env": dict(server.env)}
    # Unless it is required, the turn begins without a server that is slow to start.
    return {**where, "required": True}


def _usage(counts: Json) -> Usage:
    read, written = counts["cached_input_tokens"], counts.get("cache_write_input_tokens", 0)
    return Usage(
        input=counts["input_tokens"] - read - written,
        output=counts["output_tokens"],
        cache_read=read,
        cache_write=written,
        reasoning=counts.get("reasoning_output_tokens", 0),
    )


def _unwrapped(command: str) -> str:
    """What the model wrote, without the `bash -lc` that Codex puts around it."""
    with suppress(ValueError):
        # Given None, it would wait for this process's own stdin.
        match shlex.split(command or ""):
            case [_, "-lc" | "-c", script]:
                return script
    return command


async def _recorded(sandbox: Sandbox, thread: str) -> list[Json]:
    find = ["find", f"{sandbox.home}/.codex/sessions", "-name", f"rollout-*-{thread}.jsonl"]
    process = await sandbox.spawn([*find, "-exec", "grep", "-h", '"event_msg"', "{}", "+"])
    return [entry async for line in Lines(process.stdout) if (entry := parse_object(line))]


def _items(entries: list[Json], since: str) -> Iterator[Json]:
    """A thread's recorded items, in the shapes that `codex exec` prints."""
    for entry in entries:
        if entry["payload"].get("type") != "item_completed" or entry["timestamp"] < since:
            continue
        item = entry["payload"]["item"]
        item["type"] = to_snake(item["type"])
        match item["type"]:
            case "command_execution":
                yield item | {"command": shlex.join(item["command"])}
            case "agent_message":
                yield item | {"text": text_of(item["content"])}
            case "reasoning" if item["summary_text"]:
                yield item | {"text": "\n".join(item["summary_text"])}
            case "file_change":
                changes = [{"path": path, "kind": c["type"]} for path, c in item["changes"].items()]
                yield item | {"changes": changes}
            case "collab_agent_tool_call":
                yield item | {"type": "collab_tool_call"}
            case "sub_agent_activity" if item["kind"] == "started":
                spawn = {"tool": "spawn_agent", "receiver_thread_ids": [item["agent_thread_id"]]}
                yield item | spawn | {"type": "collab_tool_call"}
            case "mcp_tool_call" | "web_search":
                yield item
