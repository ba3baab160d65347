"""Starts `vttc serve` on loopback for the tests."""

import contextlib
import subprocess
from collections.abc import Iterator
from pathlib import Path

import openai
import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--vttc", required=True, help="the vttc binary")
    parser.addoption("--model", required=True, help="a model written by the testkit's presets example")


@contextlib.contextmanager
def serve(vttc: str, model: str | Path, *more: str) -> Iterator[str]:
    options = ["--port", "0", "--api-key", "sesame", "--ctx", "256", "--batch", "2", "--threads", "1", *more]
    with (
        pytest.MonkeyPatch.context() as environment,
        subprocess.Popen([vttc, "serve", model, *options], stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            environment.setenv("no_proxy", "127.0.0.1")
            assert server.stdout is not None
            url = server.stdout.readline().removeprefix("listening on ").strip()
            assert url.startswith("http://127.0.0.1:")
            yield url
            server.terminate()
            assert server.wait(timeout=60) == 0
        finally:
            server.kill()


@pytest.fixture(scope="session")
def client(pytestconfig: pytest.Config) -> Iterator[openai.OpenAI]:
    with (
        serve(pytestconfig.getoption("--vttc"), pytestconfig.getoption("--model")) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", max_retries=0, timeout=120) as connected,
    ):
        yield connected


@pytest.fixture(scope="session")
def reciter(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """The URL of a model that always reasons, answers and calls a tool. Cargo's examples are beside the binary."""
    vttc, model = pytestconfig.getoption("--vttc"), tmp_path_factory.mktemp("reciter") / "model.gguf"
    template = "{# <tool_call> #}{% for message in messages %}{{ message.content }};{% endfor %}<think>\n\n"
    call = '\n<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    script = ["Hmm,", " yes.", "\n</think>\n\n", "Sure,", " now.", call]
    subprocess.run([Path(vttc).parent / "examples" / "reciter", model, template, *script], check=True)
    with serve(vttc, model, "--temperature", "0") as url:
        yield url
