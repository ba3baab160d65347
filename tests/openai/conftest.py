"""Starts `vttc serve` on loopback for the tests."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import openai
import pytest

# Nothing here may send traces or look for a proxy. The packages read these when they are imported.
os.environ.update(
    no_proxy="127.0.0.1", OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false", OTEL_SDK_DISABLED="true"
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--vttc", required=True, help="the vttc binary")
    parser.addoption("--model", required=True, help="a model written by the testkit's presets example")


@contextlib.contextmanager
def start(vttc: str, model: str | Path, *more: str) -> Iterator[tuple[subprocess.Popen[str], str]]:
    options = ["--port", "0", "--api-key", "sesame", "--batch", "2", "--threads", "1", *more]
    with subprocess.Popen([vttc, "serve", model, *options], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            url = server.stdout.readline().removeprefix("listening on ").strip()
            assert url.startswith("http://127.0.0.1:")
            yield server, url
        finally:
            server.kill()


@contextlib.contextmanager
def serve(vttc: str, model: str | Path, *more: str, context: int = 256) -> Iterator[str]:
    with start(vttc, model, "--ctx", str(context), *more) as (server, url):
        yield url
        server.terminate()
        assert server.wait(timeout=60) == 0


def write_reciter(vttc: str, folder: Path, template: str, script: list[str]) -> Path:
    """Cargo's examples are beside the binary."""
    model = folder / "model.gguf"
    subprocess.run([Path(vttc).parent / "examples" / "reciter", model, template, *script], check=True)
    return model


@pytest.fixture(scope="session")
def client(pytestconfig: pytest.Config) -> Iterator[openai.OpenAI]:
    with (
        serve(pytestconfig.getoption("--vttc"), pytestconfig.getoption("--model")) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", max_retries=0, timeout=120) as connected,
    ):
        yield connected


@pytest.fixture(scope="session")
def reciter(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """The URL of a model that always reasons, answers and calls a tool."""
    vttc, folder = pytestconfig.getoption("--vttc"), tmp_path_factory.mktemp("reciter")
    template = "{# <tool_call> #}{% for message in messages %}{{ message.content }};{% endfor %}<think>\n\n"
    call = '\n<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    script = ["Hmm,", " yes.", "\n</think>\n\n", "Sure,", " now.", call]
    with serve(vttc, write_reciter(vttc, folder, template, script), "--temperature", "0") as url:
        yield url


@pytest.fixture(scope="session")
def adder(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """The URL of a model that calls `add` if it has tools, and otherwise, or after a result, says "It is three."

    It knows no JSON. Where a grammar forbids its script, it picks among the allowed tokens at random.
    """
    vttc, folder = pytestconfig.getoption("--vttc"), tmp_path_factory.mktemp("adder")
    template = "{# <tool_call> #};{% if not tools or messages[-1].role == 'tool' %}<|answer|>{% endif %}"
    call = ["<tool_call>", '{"name": "add", "arguments": ', '{"a": 1, "b": 2}}', "</tool_call>", "<|endoftext|>"]
    model = write_reciter(vttc, folder, template, [*call, "<|answer|>", "It is", " three."])
    with serve(vttc, model, "--seed", "1", context=1024) as url:
        yield url
