"""Each route through the official `openai` package, streamed and whole."""

from typing import Any

import openai
import pytest
from openai import OpenAI
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

CHAT: dict[str, Any] = {
    "model": "any",
    "messages": [{"role": "system", "content": "be brief"}, {"role": "user", "content": "why is the sky blue"}],
    "max_completion_tokens": 24,
    "extra_body": {"ignore_eos": True},
}
COMPLETION: dict[str, Any] = {
    "model": "any",
    "prompt": "once upon a time",
    "max_tokens": 24,
    "extra_body": {"ignore_eos": True},
}
SAMPLINGS = [{"temperature": 0}, {"temperature": 1.2, "top_p": 0.95, "frequency_penalty": 0.5, "seed": 7}]


def test_models(client: OpenAI) -> None:
    (model,) = client.models.list()
    assert model.to_dict()["max_model_len"] == 256
    assert client.models.retrieve(model.id) == model
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another")


def test_health_and_metrics(client: OpenAI) -> None:
    root = client.with_options(base_url=str(client.base_url).removesuffix("v1/"))
    assert root.get("health", cast_to=object) == {"status": "ok"}

    def generated() -> int:
        lines = root.get("metrics", cast_to=str).splitlines()
        return int(dict(line.split(" ") for line in lines if not line.startswith("#"))["vttc_generated_tokens_total"])

    before = generated()
    client.completions.create(**COMPLETION)
    assert generated() == before + 24


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_chat(client: OpenAI, sampling: dict[str, Any]) -> None:
    request: dict[str, Any] = CHAT | sampling | {"logprobs": True, "top_logprobs": 3}
    whole = client.chat.completions.create(**request)
    chunks = list(client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    # The package builds its objects without checking them, unless it is asked to.
    ChatCompletion.model_validate(whole.to_dict())
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict())

    (choice,), parts = whole.choices, [chunk.choices[0] for chunk in chunks[:-1]]
    assert choice.message.content and choice.message.content == "".join(part.delta.content or "" for part in parts)
    assert choice.message.role == parts[0].delta.role == "assistant"
    assert choice.finish_reason == parts[-1].finish_reason == "length"
    assert choice.logprobs is not None
    assert choice.logprobs.content == [entry for part in parts if part.logprobs for entry in part.logprobs.content]
    assert len({chunk.id for chunk in chunks}) == 1

    usage = chunks[-1].usage
    assert usage is not None and whole.usage is not None and usage.prompt_tokens_details is not None
    assert usage.total_tokens == whole.usage.total_tokens == usage.prompt_tokens + 24
    assert usage.prompt_tokens_details.cached_tokens


def test_top_logprobs(client: OpenAI) -> None:
    entries = client.chat.completions.create(**CHAT, temperature=0, logprobs=True, top_logprobs=3).choices[0].logprobs
    assert len(entries.content) == 24
    for entry in entries.content:
        first, second, third = entry.top_logprobs
        assert (first.bytes, first.logprob) == (entry.bytes, entry.logprob)
        assert 0 >= first.logprob >= second.logprob >= third.logprob


def test_the_streaming_helper(client: OpenAI) -> None:
    with client.chat.completions.stream(**CHAT, temperature=0) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
    assert text == client.chat.completions.create(**CHAT, temperature=0).choices[0].message.content


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("prompt", ["once upon a time", [5, 300, 41]])
def test_completions(client: OpenAI, sampling: dict[str, Any], prompt: str | list[int]) -> None:
    request: dict[str, Any] = COMPLETION | sampling | {"prompt": prompt, "logprobs": 2}
    (choice,) = Completion.model_validate(client.completions.create(**request).to_dict()).choices
    parts = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert choice.text and choice.text == "".join(part.text for part in parts)
    assert choice.finish_reason == parts[-1].finish_reason == "length"
    assert choice.logprobs is not None
    for name, values in choice.logprobs:
        assert len(values) == 24
        assert values == [value for part in parts[:-1] for value in getattr(part.logprobs, name)]


def test_a_stop_string_that_spans_tokens(client: OpenAI) -> None:
    free = client.completions.create(**COMPLETION, temperature=0, logprobs=0).choices[0]
    boundary = free.logprobs.text_offset[12]
    stop = free.text[boundary - 2 : boundary + 2]
    request: dict[str, Any] = COMPLETION | {"temperature": 0, "stop": [stop]}
    whole = client.completions.create(**request).choices[0]
    streamed = "".join(chunk.choices[0].text for chunk in client.completions.create(**request, stream=True))
    assert (whole.text, streamed, whole.finish_reason) == (free.text.split(stop)[0], whole.text, "stop")


def test_seeds(client: OpenAI) -> None:
    texts = [client.completions.create(**COMPLETION, seed=seed).choices[0].text for seed in [1, 1, 2, None, None]]
    assert texts[0] == texts[1] and len(set(texts)) == 4


@pytest.mark.parametrize("stream", [False, True])
def test_errors(client: OpenAI, stream: bool) -> None:
    with pytest.raises(openai.BadRequestError, match=r"300 tokens .* 256") as too_long:
        client.completions.create(model="any", prompt=[5] * 300, stream=stream)
    assert too_long.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError) as unsupported:
        client.chat.completions.create(**CHAT, logit_bias={"five": 1}, stream=stream)
    assert (unsupported.value.type, unsupported.value.param) == ("invalid_request_error", "logit_bias")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").chat.completions.create(**CHAT, stream=stream)
