"""What it costs that the gateway ends TLS, beside the same client going direct, and mitmproxy."""

import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from bench import https_client, https_mock, usage
from bench.failure import Failure
from bench.https_mock import KEY
from bench.lab import Lab
from bench.peers import MITMPROXY
from bench.process import Command, Process
from bench.rows import (
    GIB,
    MB,
    Row,
    adds_at_most,
    at_least,
    at_most,
    bytes_a_second,
    megabytes,
    seconds,
    under,
)
from bench.sampling import medians


def measure(lab: Lab) -> Iterator[Row]:
    with https_mock.serving(lab) as (port, certificate), ExitStack() as stack:
        flags: tuple[str, ...] = ("--secret", f"BENCH_KEY@localhost:{port}")
        yield from _launch(lab, flags, port)

        script = shutil.copy(https_client.__file__, lab.workspace)
        client = (os.path.realpath(sys.executable), "-I", "-S", script)
        if not sys.base_prefix.startswith("/usr"):
            flags += ("--readable-root", sys.base_prefix)

        def start(command: Command, roots: Path, key: str = KEY) -> Process:
            command = _with(command, BENCH_KEY=key, SSL_CERT_FILE=str(roots))
            return stack.enter_context(Process(command))

        clients = [
            start(lab.sandboxed(*client, str(port), flags=flags), certificate),
            start(lab.command(*client, str(port)), certificate),
        ]
        try:
            its_port, its_ca = stack.enter_context(_mitmproxy(lab, port, certificate))
            clients.append(start(lab.command(*client, str(its_port)), its_ca, "placeholder"))
        except (Failure, OSError) as error:
            yield Row("an opened request, beside mitmproxy", skipped=f"no mitmproxy: {error}")
        yield from _traffic(lab, clients)


def _with(command: Command, **variables: str) -> Command:
    return Command(command.argv, {**command.env, **variables})


def _launch(lab: Lab, flags: tuple[str, ...], port: int) -> Iterator[Row]:
    secret = _with(lab.sandboxed("true", flags=flags), BENCH_KEY=KEY)
    allowed = lab.sandboxed("true", flags=("--allow-host", f"localhost:{port}"))
    ours, without = medians(lab.size(200, quick=20), secret.time, allowed.time)
    yield Row("`run --secret … -- true`", ours, ("with `--allow-host`", without), at_most(1.3))


def _traffic(lab: Lab, clients: list[Process]) -> Iterator[Row]:
    def each(rounds: int, action: str, amount: int) -> list[float]:
        return medians(rounds, *(partial(_ask, it, action, amount) for it in clients))

    for measure, action, rounds, limit in [
        ("an opened request on a kept connection", "download", lab.size(2000, quick=100), 0.3e-3),
        ("an opened request on a new connection", "connect", lab.size(300, quick=20), 3e-3),
    ]:
        ours, direct, *peer = each(rounds, action, 100)
        yield Row(measure, ours, ("direct", direct), adds_at_most(limit, seconds))
        yield from (Row(measure, ours, ("mitmproxy", it)) for it in peer)

    inside = clients[0]
    before = usage.peak_resident(inside.pid)
    size = lab.size(GIB // 4, quick=GIB // 64)
    for action in ("download", "upload"):
        measure = f"opened bulk {action}"
        ours, direct, *peer = (size / it for it in each(lab.size(7, quick=1), action, size))
        yield Row(measure, ours, ("direct TLS", direct), at_least(0.4), bytes_a_second)
        yield from (Row(measure, ours, ("mitmproxy", it), unit=bytes_a_second) for it in peer)

    size = lab.size(GIB, quick=GIB // 16)
    for action in ("download", "upload"):
        _ask(inside, action, size)
    growth = usage.peak_resident(inside.pid) - before
    measure = f"growth of peak memory over {size >> 20} MiB each way"
    yield Row(measure, growth, target=under(8 * MB, megabytes), unit=megabytes)


def _ask(client: Process, action: str, amount: int) -> float:
    client.send_line(f"{action} {amount}")
    return float(client.read_line())


@contextmanager
def _mitmproxy(lab: Lab, server_port: int, certificate: Path) -> Iterator[tuple[int, Path]]:
    """It sets the key in each request, and streams bodies. Yields its port and its CA."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    directory = lab.directory / "mitmproxy"
    settings = {
        "confdir": directory,
        "listen_host": "127.0.0.1",
        "listen_port": port,
        "mode": f"reverse:https://localhost:{server_port}",
        "modify_headers": f"/~q/Authorization/Bearer {KEY}",
        "ssl_verify_upstream_trusted_ca": certificate,
        "stream_large_bodies": "64k",
    }
    options = [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]
    with Process(lab.command(MITMPROXY.program, "--quiet", *options)) as proxy:
        _await_listener(port)
        yield port, directory / "mitmproxy-ca-cert.pem"
        os.kill(proxy.pid, signal.SIGTERM)


def _await_listener(port: int) -> None:
    for _ in range(600):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    raise Failure("it did not listen within a minute")
