"""LangChain and OpenAI's Agents SDK each finish a tool round trip, with their default settings."""

import asyncio
import os
import re
from pathlib import Path

import pytest

from . import tool_user
from .tool_user import ANSWER

PAGE = Path(__file__).parents[2] / "docs" / "responses.md"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with tool_user.serving(tmp_path_factory.mktemp("tool_user")) as clients:
        yield clients


@pytest.fixture(autouse=True)
def url(server, monkeypatch):
    """Return the server's URL. The clients get no proxy or account from the environment, and send no traces."""
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(("OPENAI_", "LANGCHAIN_", "LANGSMITH_")):
            monkeypatch.delenv(name)
    address = f"http://127.0.0.1:{server.port}/v1"
    for name, value in {"LANGSMITH_TRACING": "false", "NO_PROXY": "*", "OPENAI_BASE_URL": address}.items():
        monkeypatch.setenv(name, value)
    server.prompts.clear()
    return address


def weather(city: str) -> str:
    """Give a city's weather."""
    return f"Clear in {city}"


def check_round_trip(server):
    question, with_result = server.prompts[-2:]
    assert "Give a city's weather." in question
    assert '"arguments": {"city": "Oslo"}' in with_result and "<tool_response>\nClear in Oslo\n" in with_result


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("options", [{}, {"use_responses_api": True}], ids=["chat", "responses"])
def test_langchain(server, url, options, stream):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="tiny", base_url=url, api_key="none", **options).bind_tools([weather])

    def ask(messages):
        first, *others = model.stream(messages) if stream else [model.invoke(messages)]
        return sum(others, first)

    messages = [("user", "Is it warm?")]
    messages.append(ask(messages))
    messages += [tool(weather).invoke(call) for call in messages[-1].tool_calls]
    assert ask(messages).text == ANSWER
    check_round_trip(server)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_agents_sdk(server, url, api, stream):
    import agents
    import openai

    agents.set_tracing_disabled(True)

    async def run():
        async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
            model = getattr(agents, api)("tiny", client)
            agent = agents.Agent("Guide", instructions="Be brief.", model=model, tools=[agents.function_tool(weather)])
            if not stream:
                return await agents.Runner.run(agent, "Is it warm?")
            result = agents.Runner.run_streamed(agent, "Is it warm?")
            async for _ in result.stream_events():
                pass
            return result

    assert asyncio.run(run()).final_output == ANSWER
    check_round_trip(server)


@pytest.mark.parametrize(
    "example", re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL), ids="{:.20}".format
)
def test_the_examples_of_the_docs(server, url, example, capsys):
    exec(example.replace("http://127.0.0.1:8000/v1", url).replace('"assistant"', '"tiny"'), {})
    assert ANSWER in capsys.readouterr().out
    check_round_trip(server)
