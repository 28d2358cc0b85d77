"""A plain model with no agent CLI: a loop of tool calls, run as a `function_harness` is."""

from __future__ import annotations

import functools
import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Literal

from pytest_reeval.harness.agent_tools import AgentTools, McpTool, ToolResult
from pytest_reeval.harness.base import Session
from pytest_reeval.harness.function import FunctionHarness
from pytest_reeval.harness.own import MeteredModel, OwnAgent, ProviderModel
from pytest_reeval.models.apis import FORMATS
from pytest_reeval.models.apis.base import Chat, ChatCall, ChatTool, Json
from pytest_reeval.spec.host import Trace
from pytest_reeval.spec.layout import Transport
from pytest_reeval.spec.text import shorten

if TYPE_CHECKING:
    from pytest_reeval.provision.site import Site

MAX_STEPS = 100
"""Requests in one turn. A model that goes on past them has ended its turn with no reply."""

MAX_OUTPUT = 100_000
"""Characters of a tool's output that the model is shown."""

_Action = Callable[[Json], Awaitable[ToolResult]]


class ModelHarness(OwnAgent):
    """A model of any provider, with a shell, files, skills and stdio MCP servers as its tools.

    Its system prompt is one line, the rules, and each skill's description. It installs nothing.
    """

    kind: Literal["model"] = "model"
    model: ProviderModel

    positional = ("model",)
    unreported = frozenset({"web_search", "web_fetch", "glob", "grep", "edit", "agent", "todo"})

    @property
    def transports(self) -> frozenset[Transport]:
        return frozenset({"stdio"})

    async def start(self, site: Site, *, n: int, trace: Trace) -> Session:
        harness = FunctionHarness.model_construct(**dict(self), fn=_take_turn)
        return await harness.start(site, n=n, trace=trace)


async def _take_turn(prompt: str, tools: AgentTools) -> str:
    if not tools.state:
        tools.state["chat"], tools.state["actions"] = await _begin(tools)
    chat: Chat = tools.state["chat"]
    chat.say(prompt)
    for _ in range(MAX_STEPS):
        text, calls = chat.hear(await _ask(tools.model, chat))
        if not calls:
            return text
        chat.answer([(call, await _act(tools.state["actions"], call)) for call in calls])
    return ""


async def _begin(tools: AgentTools) -> tuple[Chat, dict[str, _Action]]:
    own: dict[str, tuple[Callable[..., Awaitable[ToolResult]], tuple[str, ...]]] = {
        "shell": (tools.exec, ("command",)),
        "read_file": (tools.read, ("path",)),
        "write_file": (tools.write, ("path", "content")),
    }
    if tools.skills:
        own["load_skill"] = tools.skill, ("name",)
    offered, actions = [], dict[str, _Action]()
    for name, (method, parameters) in own.items():
        properties = {parameter: {"type": "string"} for parameter in parameters}
        schema = {"type": "object", "properties": properties, "required": parameters}
        offered.append(ChatTool(name, method.__doc__ or "", schema))
        actions[name] = functools.partial(_use, method, parameters)
    for tool in await tools.mcp_tools():
        offered.append(ChatTool(name := _spell(tool), tool.description, tool.input_schema))
        actions[name] = functools.partial(tools.call_mcp, tool.server, tool.name)
    skills = [f"The skill {name} can be loaded: {about}" for name, about in tools.skills.items()]
    lead = f"You are a helpful assistant. Your working directory is {tools.workspace}."
    system = "\n\n".join(filter(None, [lead, tools.rules, *skills]))
    return FORMATS[tools.model.api].chat(tools.model.name, system, offered), actions


def _spell(tool: McpTool) -> str:
    """Within what every provider takes as a name."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", f"{tool.server}__{tool.name}")[-64:]


async def _use(
    method: Callable[..., Awaitable[ToolResult]], parameters: tuple[str, ...], arguments: Json
) -> ToolResult:
    values = [arguments.get(name) for name in parameters]
    if not all(isinstance(value, str) for value in values):
        return ToolResult(f"this tool takes text for {' and '.join(parameters)}", ok=False)
    return await method(*values)


async def _act(actions: dict[str, _Action], call: ChatCall) -> str:
    if call.name not in actions:
        return f'there is no tool "{call.name}"'
    if call.arguments is None:
        return "the arguments must be a JSON object"
    result = await actions[call.name](call.arguments)
    return shorten(result.output, MAX_OUTPUT) or "(no output)"


async def _ask(model: MeteredModel, chat: Chat) -> Json:
    """The gateway tries again for it. What this raises is overruled by what the gateway saw."""
    import httpx

    path, body = chat.request()
    headers = {"authorization": f"Bearer {model.api_key}", **FORMATS[model.api].headers}
    if own := FORMATS[model.api].key_header:
        headers[own] = model.api_key
    # The gateway is plain HTTP on loopback, so no certificates are loaded and no proxy is used.
    async with httpx.AsyncClient(verify=False, trust_env=False, timeout=None) as client:
        url = model.base_url.removesuffix("/v1") + path
        response = await client.post(url, headers=headers, json=body)
    reply: Json = response.raise_for_status().json()
    return reply
