"""Starts `vttc serve` on loopback for the tests."""

import subprocess
from collections.abc import Iterator

import openai
import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--vttc", required=True, help="the vttc binary")
    parser.addoption("--model", required=True, help="a model written by the testkit's presets example")


@pytest.fixture(scope="session")
def client(pytestconfig: pytest.Config) -> Iterator[openai.OpenAI]:
    command = [pytestconfig.getoption("--vttc"), "serve", pytestconfig.getoption("--model")]
    options = ["--port", "0", "--api-key", "sesame", "--ctx", "256", "--batch", "2", "--threads", "1"]
    with (
        pytest.MonkeyPatch.context() as environment,
        subprocess.Popen(command + options, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            environment.setenv("no_proxy", "127.0.0.1")
            assert server.stdout is not None
            url = server.stdout.readline().removeprefix("listening on ").strip()
            assert url.startswith("http://127.0.0.1:")
            with openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", max_retries=0, timeout=120) as connected:
                yield connected
            server.terminate()
            assert server.wait(timeout=60) == 0
        finally:
            server.kill()
