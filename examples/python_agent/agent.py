"""A coding agent on pydantic-ai. It needs `pip install "pydantic-ai-slim[openai]"`."""

from pydantic_ai import Agent, Tool
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from pytest_reeval import AgentTools, McpTool


async def take_turn(prompt: str, tools: AgentTools) -> str:
    # Made here, since each conversation has its own endpoint and its own event loop.
    provider = OpenAIProvider(base_url=tools.model.base_url, api_key=tools.model.api_key)
    skills = [f"Skill {name}: {description}" for name, description in tools.skills.items()]
    agent = Agent(
        OpenAIChatModel(tools.model.name, provider=provider),
        instructions=[f"You are a coding agent in {tools.workspace}.", tools.rules, *skills],
        tools=[
            Tool(tools.exec, name="shell"),
            tools.read,
            tools.write,
            tools.skill,
            *(forward(tools, tool) for tool in await tools.mcp_tools()),
        ],
    )
    async with agent:
        result = await agent.run(prompt, message_history=tools.state.get("history"))
    tools.state["history"] = result.all_messages()
    return result.output


def forward(tools: AgentTools, tool: McpTool) -> Tool:
    async def call(**arguments):
        return await tools.call_mcp(tool.server, tool.name, arguments)

    name = f"{tool.server}_{tool.name}"
    return Tool.from_schema(call, name, tool.description, tool.input_schema)
