"""`envloom serve` on loopback, in safetensors: beside a local batch, and beside an empty route."""

from __future__ import annotations

import contextlib
import json
import socket
import subprocess
import sys
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any

import quiet

import envloom
from envloom._cli.bench.loops import envloom_batch
from envloom._cli.bench.policies import action_batches
from envloom._cli.bench.timing import Window, timed
from envloom._data.space_json import decode_space
from envloom._http.client.transport import Request, Transport
from envloom._http.wire import tensors
from envloom._http.wire.messages import JSON, TENSORS

# These are the fields that the other benchmarks read, and those that a learner needs besides.
FIELDS = "obs,reward,terminated,truncated,final_obs"


@contextlib.contextmanager
def server() -> Iterator[str]:
    command = [sys.executable, "-m", "envloom", "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


@contextlib.contextmanager
def served(url: str, env: str, num_envs: int) -> Iterator[dict[str, Any]]:
    spec = json.dumps({"id": env, "num_envs": num_envs, "seed": 0}).encode()
    with contextlib.closing(Transport(url, None)) as transport:
        reply = transport.ask(Request("POST", "/v1/envs", spec, {"Content-Type": JSON}))
        batch = json.loads(reply.checked().body)
        yield batch
        transport.ask(Request("DELETE", f"/v1/envs/{batch['name']}"))


@contextlib.contextmanager
def bare_socket(url: str) -> Iterator[Callable[..., bytes]]:
    """A client that does as little as one in Rust would, so that the time is the server's."""
    address = urllib.parse.urlsplit(url)
    with socket.create_connection((address.hostname, address.port)) as link:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        file = link.makefile("rb")

        def ask(line: str, body: bytes = b"") -> bytes:
            head = f"{line} HTTP/1.1\r\nHost: {address.netloc}\r\nAccept: {TENSORS}\r\n"
            head += f"Content-Type: {TENSORS}\r\nContent-Length: {len(body)}\r\n\r\n"
            link.sendall(head.encode() + body)
            status, length = file.readline(), 0
            while (header := file.readline()).strip():
                if header.startswith(b"content-length:"):
                    length = int(header[15:])
            reply = file.read(length)
            assert status.startswith(b"HTTP/1.1 200"), reply
            return reply

        yield ask


@contextlib.contextmanager
def by_connect(url: str, env: str, num_envs: int) -> Iterator[Window]:
    """Times `connect`, which fetches every field and info, and checks each action."""
    with served(url, env, num_envs) as batch, envloom.connect(url, batch["name"]) as envs:
        envs.reset()

        def step(actions: Any) -> object:
            result = envs.step(actions)
            return result.obs, result.reward, result.done

        yield timed(step, action_batches(envs.single_action_space, num_envs), num_envs)


@contextlib.contextmanager
def by_socket(url: str, env: str, num_envs: int) -> Iterator[Window]:
    """Times the minimal client, with the packing of actions and the unpacking of replies."""
    with served(url, env, num_envs) as batch, bare_socket(url) as ask:
        path = f"/v1/envs/{batch['name']}"
        ask(f"POST {path}/reset")

        def step(actions: Any) -> object:
            body = tensors.pack({"actions": actions})
            return tensors.unpack(ask(f"POST {path}/step?fields={FIELDS}", body))

        yield timed(step, action_batches(decode_space(batch["action_space"]), num_envs), num_envs)


@contextlib.contextmanager
def empty_by_connect(url: str, num_envs: int) -> Iterator[Window]:
    """Times a route that does nothing, through the HTTP client that `connect` uses."""
    with contextlib.closing(Transport(url, None)) as transport:
        yield timed(transport.ask, [Request("GET", "/v1/health")], num_envs)


@contextlib.contextmanager
def empty_by_socket(url: str, num_envs: int) -> Iterator[Window]:
    with bare_socket(url) as ask:
        yield timed(ask, ["GET /v1/health"], num_envs)


def measure(url: str, env: str, num_envs: int, options: Any) -> dict[str, str]:
    contenders = {
        "local": envloom_batch(env, num_envs),
        "`connect`": by_connect(url, env, num_envs),
        "bare socket": by_socket(url, env, num_envs),
        "empty route, `connect`'s client": empty_by_connect(url, num_envs),
        "empty route, bare socket": empty_by_socket(url, num_envs),
    }
    results, note = quiet.compare(contenders, options)
    cells = {f"{name}, µs": f"{1e6 * num_envs / results.rate(name):,.0f}" for name in contenders}
    clients, empties = list(contenders)[1:3], list(contenders)[3:]
    for client, empty in zip(clients, empties, strict=True):
        cells[f"{client}: speed / local"] = quiet.ratio(results, client, "local")
        cells[f"{client}: time / empty route"] = quiet.ratio(results, empty, client)
    return cells | {"steady windows": note}


if __name__ == "__main__":
    parser = quiet.arguments(__doc__)
    parser.set_defaults(patience=20)
    options = parser.parse_args()
    with server() as url:
        workloads = [("atari/Pong", 16), ("CartPole-v1", 64)]
        columns = {f"{env} x{n}": measure(url, env, n, options) for env, n in workloads}
    print("| a step of the batch |", " | ".join(columns), "|\n|---|" + "--:|" * len(columns))
    for row in next(iter(columns.values())):
        print(f"| {row} |", " | ".join(column[row] for column in columns.values()), "|")
