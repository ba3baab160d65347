"""Reasoning, text and tool calls through the official packages, on the three APIs that agents use."""

from collections.abc import Iterator
from typing import Any

import anthropic
import pytest
from anthropic import Anthropic
from anthropic.types import Message, RawMessageStreamEvent
from openai import OpenAI
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

SCHEMA: dict[str, Any] = {"type": "object", "properties": {"a": {"type": "integer"}}}
RESPONSE: dict[str, Any] = {
    "model": "any",
    "input": [{"role": "user", "content": "hi"}],
    "tools": [{"type": "function", "name": "add", "parameters": SCHEMA, "strict": False}],
}
MESSAGE: dict[str, Any] = {
    "model": "any",
    "messages": [{"role": "user", "content": "hi"}],
    "tools": [{"name": "add", "input_schema": SCHEMA}],
}


@pytest.fixture
def agent(reciter: str) -> Iterator[OpenAI]:
    with OpenAI(base_url=f"{reciter}/v1", api_key="sesame", max_retries=0, timeout=120) as connected:
        yield connected


@pytest.fixture
def claude(reciter: str) -> Iterator[Anthropic]:
    with Anthropic(base_url=reciter, api_key="sesame", max_retries=0, timeout=120) as connected:
        yield connected


def gist(response: Any) -> list[str]:
    return [
        f"{item.name}{item.arguments}" if item.type == "function_call" else f"{item.type}: {item.content[0].text}"
        for item in response.output
    ]


def test_responses(agent: OpenAI) -> None:
    # The packages build their objects without checking them, unless they are asked to.
    whole = Response.model_validate(agent.responses.create(**RESPONSE).to_dict())
    assert gist(whole) == ["reasoning: Hmm, yes.", "message: Sure, now.", 'add{"a":1}']
    assert whole.status == "completed" and whole.usage is not None
    assert (whole.usage.output_tokens, whole.usage.output_tokens_details.reasoning_tokens) == (7, 3)

    events = list(agent.responses.create(**RESPONSE, stream=True))
    for number, event in enumerate(events):
        assert TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict()).sequence_number == number
    assert "".join(getattr(event, "delta", "") for event in events) == 'Hmm, yes.Sure, now.{"a":1}'
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    with agent.responses.stream(**RESPONSE) as stream:
        assert gist(stream.get_final_response()) == gist(whole)


def test_a_responses_output_can_be_sent_back(agent: OpenAI) -> None:
    first = agent.responses.create(**RESPONSE)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "2"}
    request: dict[str, Any] = RESPONSE | {"input": [*RESPONSE["input"], *first.output, result]}
    assert agent.responses.create(**request).usage.input_tokens > first.usage.input_tokens


def test_a_response_that_is_cut_short(agent: OpenAI) -> None:
    last = list(agent.responses.create(**RESPONSE, max_output_tokens=2, stream=True))[-1]
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert (gist(last.response), last.response.output[0].status) == (["reasoning: Hmm, yes."], "incomplete")


def test_messages(claude: Anthropic) -> None:
    whole = Message.model_validate(claude.messages.create(**MESSAGE, max_tokens=20).to_dict())
    for event in claude.messages.create(**MESSAGE, max_tokens=20, stream=True):
        TypeAdapter(RawMessageStreamEvent).validate_python(event.to_dict())
    with claude.messages.stream(**MESSAGE, max_tokens=20) as stream:
        streamed = stream.get_final_message()
    counted = claude.messages.count_tokens(**MESSAGE).input_tokens
    message: Any
    for message in [whole, streamed]:
        thinking, text, call = message.content
        assert (thinking.thinking, text.text, call.name, call.input) == ("Hmm, yes.", "Sure, now.", "add", {"a": 1})
        assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", 7)
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "2"}
    turns = [{"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
    request: dict[str, Any] = MESSAGE | {"messages": MESSAGE["messages"] + turns}
    assert claude.messages.count_tokens(**request).input_tokens > counted


def test_a_stop_sequence_and_errors(claude: Anthropic) -> None:
    message = claude.messages.create(**MESSAGE, max_tokens=20, stop_sequences=["never", ", now"])
    assert (message.content[-1].text, message.stop_reason, message.stop_sequence) == ("Sure", "stop_sequence", ", now")
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        claude.with_options(api_key="wrong").messages.create(**MESSAGE, max_tokens=1)
    with pytest.raises(anthropic.BadRequestError, match="not among"):
        claude.messages.create(**MESSAGE, max_tokens=1, tool_choice={"type": "tool", "name": "other"})


def test_chat_completions(agent: OpenAI) -> None:
    tools: Any = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]
    with agent.chat.completions.stream(model="any", messages=MESSAGE["messages"], tools=tools, n=2) as stream:
        choices = stream.get_final_completion().choices
    assert [choice.index for choice in choices] == [0, 1]
    for choice in choices:
        assert choice.message.content == "<think>\nHmm, yes.\n</think>\n\nSure, now."
        assert choice.message.tool_calls is not None and choice.message.tool_calls[0].function.arguments == '{"a":1}'
