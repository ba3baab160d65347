"""Chat, a tool and structured output through six client packages as they come, streamed and whole."""

import asyncio
from collections.abc import Callable
from typing import Any, Literal

import agents
import instructor
import pydantic_ai
import pytest
from anthropic import Anthropic
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from openai import AsyncOpenAI, OpenAI, pydantic_function_tool
from pydantic import BaseModel, ConfigDict, SecretStr
from pydantic_ai.models import Model
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

QUESTION, ANSWER = "What is 1 + 2?", "It is three."
ASKED: Any = [{"role": "user", "content": QUESTION}]
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Shade(BaseModel):
    model_config = ConfigDict(extra="forbid")
    is_dark: bool


class Paint(BaseModel):
    """The model's script has none of this, so only the mask can make an answer valid."""

    model_config = ConfigDict(extra="forbid")
    colour: Literal["red", "green"]
    shade: Shade | None


class Terms(BaseModel):
    a: int
    b: int


def adding(calls: list[tuple[int, int]]) -> Callable[[int, int], int]:
    def add(a: int, b: int) -> int:
        """Adds two numbers."""
        calls.append((a, b))
        return a + b

    return add


def connection(url: str) -> dict[str, Any]:
    return {"base_url": url, "api_key": "sesame", "max_retries": 0, "timeout": 120}


@both_ways
def test_openai(adder: str, stream: bool) -> None:
    client = OpenAI(**connection(f"{adder}/v1"))

    def chat(**more: Any) -> Any:
        if not stream:
            return client.chat.completions.parse(model="any", messages=ASKED, **more).choices[0].message
        with client.chat.completions.stream(model="any", messages=ASKED, **more) as events:
            return events.get_final_completion().choices[0].message

    def respond(**more: Any) -> Any:
        if not stream:
            return client.responses.parse(model="any", input=QUESTION, **more)
        with client.responses.stream(model="any", input=QUESTION, **more) as events:
            return events.get_final_response()

    tools = [pydantic_function_tool(Terms, name="add")]
    assert chat().content == respond().output_text == ANSWER
    assert chat(tools=tools).tool_calls[0].function.parsed_arguments == Terms(a=1, b=2)
    assert respond(tools=tools).output[0].parsed_arguments == Terms(a=1, b=2)
    assert isinstance(chat(response_format=Paint).parsed, Paint)
    assert isinstance(respond(text_format=Paint).output_parsed, Paint)


@both_ways
def test_anthropic(adder: str, stream: bool) -> None:
    client = Anthropic(**connection(adder))

    def ask(**more: Any) -> Any:
        if not stream:
            return client.messages.parse(model="any", messages=ASKED, max_tokens=500, **more)
        with client.messages.stream(model="any", messages=ASKED, max_tokens=500, **more) as events:
            return events.get_final_message()

    schemas = {"add": Terms.model_json_schema(), "paint": Paint.model_json_schema()}
    tools = [{"name": name, "input_schema": schema, "strict": True} for name, schema in schemas.items()]
    assert ask().content[0].text == ANSWER
    assert ask(tools=tools).content[0].input == {"a": 1, "b": 2}
    Paint.model_validate(ask(tools=tools, tool_choice={"type": "tool", "name": "paint"}).content[0].input)
    assert isinstance(ask(output_format=Paint).parsed_output, Paint)


@both_ways
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_pydantic_ai(adder: str, api: str, stream: bool) -> None:
    async def ask(**more: Any) -> Any:
        openai = OpenAIProvider(base_url=f"{adder}/v1", api_key="sesame")
        models: dict[str, Model] = {
            "chat": OpenAIChatModel("any", provider=openai),
            "responses": OpenAIResponsesModel("any", provider=openai),
            "messages": AnthropicModel("any", provider=AnthropicProvider(base_url=adder, api_key="sesame")),
        }
        agent = pydantic_ai.Agent(models[api], retries=0, **more)
        if not stream:
            return (await agent.run(QUESTION)).output
        async with agent.run_stream(QUESTION) as result:
            return await result.get_output()

    calls: list[tuple[int, int]] = []
    assert asyncio.run(ask()) == asyncio.run(ask(tools=[adding(calls)])) == ANSWER
    assert calls == [(1, 2)]
    assert isinstance(asyncio.run(ask(output_type=Paint)), Paint)
    if api != "messages":  # There the package allows this only for the models that it knows by name.
        assert isinstance(asyncio.run(ask(output_type=pydantic_ai.NativeOutput(Paint))), Paint)


@both_ways
@pytest.mark.parametrize("api", [agents.OpenAIChatCompletionsModel, agents.OpenAIResponsesModel])
def test_openai_agents(adder: str, api: Any, stream: bool) -> None:
    async def ask(**more: Any) -> Any:
        async with AsyncOpenAI(**connection(f"{adder}/v1")) as client:
            agent = agents.Agent(name="adder", model=api("any", client), **more)
            if not stream:
                return (await agents.Runner.run(agent, QUESTION)).final_output
            result = agents.Runner.run_streamed(agent, QUESTION)
            assert [event async for event in result.stream_events()]
            return result.final_output

    calls: list[tuple[int, int]] = []
    tools = [agents.function_tool(adding(calls))]
    assert asyncio.run(ask()) == asyncio.run(ask(tools=tools)) == ANSWER
    assert calls == [(1, 2)]
    assert isinstance(asyncio.run(ask(output_type=Paint)), Paint)


@both_ways
@pytest.mark.parametrize("mode", [instructor.Mode.TOOLS, instructor.Mode.JSON_SCHEMA])
def test_instructor(adder: str, mode: instructor.Mode, stream: bool) -> None:
    client = instructor.from_openai(OpenAI(**connection(f"{adder}/v1")), mode=mode)
    request: dict[str, Any] = {"model": "any", "messages": list(ASKED), "response_model": Paint, "max_retries": 0}
    paint = list(client.create_partial(**request))[-1] if stream else client.create(**request)
    Paint.model_validate(paint.model_dump())


@both_ways
@pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
def test_langchain(adder: str, responses: bool, stream: bool) -> None:
    key = SecretStr("sesame")
    model = ChatOpenAI(model="any", base_url=f"{adder}/v1", api_key=key, max_retries=0, use_responses_api=responses)

    def ask(runnable: Any, messages: list[Any]) -> Any:
        if not stream:
            return runnable.invoke(messages)
        first, *rest = runnable.stream(messages)
        return [first, *rest][-1] if isinstance(first, Paint) else sum(rest, first)

    calls: list[tuple[int, int]] = []
    add, question = tool(adding(calls)), HumanMessage(QUESTION)
    agent = model.bind_tools([add], strict=True)
    call = ask(agent, [question])
    result = add.invoke(call.tool_calls[0])
    assert ask(model, [question]).text == ask(agent, [question, call, result]).text == ANSWER
    assert calls == [(1, 2)]
    assert isinstance(ask(model.with_structured_output(Paint), [question]), Paint)
    assert isinstance(ask(model.with_structured_output(Paint, method="function_calling"), [question]), Paint)
