"""Two servers behind the `smg` router, as docs/serving.md sets them up."""

import contextlib
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from conftest import start

PATIENCE = 120


def eventually(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def connect(url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", max_retries=0, timeout=PATIENCE)


@contextlib.contextmanager
def route(workers: list[str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        port, metrics_port = (str(free.getsockname()[1]) for free in [one, other])
    command = [str(Path(sys.executable).with_name("smg")), "launch", "--worker-urls", *workers, "--api-key", "sesame"]
    command += ["--host", "127.0.0.1", "--port", port]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port]
    command += ["--policy", "cache_aware", "--balance-abs-threshold", "2"]
    command += ["--disable-tokenizer-autoload", "--disable-load-monitoring", "--log-level", "warn"]
    with subprocess.Popen(command) as router:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            router.kill()


def ask(client: openai.OpenAI, number: int) -> str:
    """Odd numbers stream."""
    question: openai.types.chat.ChatCompletionUserMessageParam = {"role": "user", "content": f"{number} rivers"}
    if number % 2 == 0:
        whole = client.chat.completions.create(model="tiny", messages=[question], max_tokens=8, seed=number)
        return whole.choices[0].message.content or ""
    chunks = client.chat.completions.create(model="tiny", messages=[question], max_tokens=8, seed=number, stream=True)
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def finished(url: str) -> int:
    lines = connect(url).with_options(base_url=url).get("metrics", cast_to=str).splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith('vttc_requests_total{outcome="finished"}'))


def test_no_request_fails_when_one_of_two_servers_dies(pytestconfig: pytest.Config) -> None:
    server = pytestconfig.getoption("--vttc"), pytestconfig.getoption("--model"), "--ctx", "256", "--alias", "tiny"
    with (
        start(*server) as (doomed, first),
        start(*server) as (_, second),
        route([first, second]) as url,
        ThreadPoolExecutor(16) as pool,
    ):
        router = connect(url)

        def both_have_answered() -> bool:
            with contextlib.suppress(openai.APIError):
                list(pool.map(lambda number: ask(router, number), range(100, 116)))
            return finished(first) > 0 and finished(second) > 0

        eventually(both_have_answered)
        # Stopped, it takes requests and begins none of them.
        doomed.send_signal(signal.SIGSTOP)
        answers = [pool.submit(ask, router, number) for number in range(100, 148)]
        eventually(lambda: any(answer.done() for answer in answers))
        assert not all(answer.done() for answer in answers)
        doomed.kill()
        assert [answer.result() for answer in answers] == [ask(connect(second), number) for number in range(100, 148)]
