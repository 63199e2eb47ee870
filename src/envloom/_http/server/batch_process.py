"""The program of a batch's own process, which keeps the ``VecEnv`` and writes its replies.

So whatever a batch costs (imports, compiled kernels, a reply of many megabytes, a crash) falls on
no other. It ends when its standard input closes, which is also what the server's death does.
"""

from __future__ import annotations

import contextlib
import functools
import marshal
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

from envloom._batch.make import make_vec
from envloom._batch.vec_env import VecEnv
from envloom._envs.catalogue import IMPORT_HINT
from envloom._http.server.config import Config
from envloom._http.server.memory import keep_freed_memory
from envloom._http.server.served import Served, refusal_of
from envloom._http.wire.messages import LENGTH, LENGTHS, Call, Refusal, Reply, to_json
from envloom._http.wire.spaces import described
from envloom._http.wire.values import Speller
from envloom._util.errors import EnvError, UsageError, summary

_SPIN_SECONDS = 0.001
_MOST_PARTS = 1000  # that one system call takes


def main(fd: int) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a background group may print to the terminal
    os.set_inheritable(fd, False)
    keep_freed_memory()
    with contextlib.ExitStack() as closing, contextlib.suppress(KeyboardInterrupt):
        threading.Thread(target=_interrupt_at_end_of_input, daemon=True).start()
        with contextlib.suppress(ConnectionError, EOFError):
            _serve(socket.socket(fileno=fd), closing)
        while True:  # so that the interrupt cannot come while the envs close
            signal.pause()


def _interrupt_at_end_of_input() -> None:
    os.read(sys.stdin.fileno(), 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _serve(link: socket.socket, closing: contextlib.ExitStack) -> None:
    """The first message says what to build, and the rest are calls. Each gets one reply."""
    messages = _messages(link)
    settings, spec = next(messages)
    config = Config(**settings)
    try:
        envs = closing.enter_context(_build(spec, config))
        served = Served(envs, config)
        reply = Reply(201, to_json(_description(envs, served)))
    except Exception as error:
        _send(link, _failure(error), None, None)
        return
    while True:
        _send(link, reply, served.etag, served.news())
        call = Call(*next(messages))
        try:
            reply = served.answer(call)
        except Exception as error:
            reply = _failure(error)


def _send(link: socket.socket, reply: Reply, etag: bytes | None, news: Any) -> None:
    head = marshal.dumps((reply.status, reply.content_type, list(reply.headers), etag, news))
    size = len(reply.body) + sum([array.nbytes for array in reply.arrays])
    parts: list[Any] = [LENGTHS.pack(len(head), size) + head, reply.body, *reply.arrays]
    sent = link.sendmsg(parts[:_MOST_PARTS])
    if sent < len(parts[0]) + size:  # too many parts, or a signal came
        link.sendall(b"".join(parts)[sent:])


def _messages(link: socket.socket) -> Iterator[Any]:
    poller = select.poll()
    poller.register(link, select.POLLIN)
    with open(link.fileno(), "rb", closefd=False) as file:
        while len(prefix := file.read(LENGTH.size)) == LENGTH.size:
            yield marshal.loads(file.read(LENGTH.unpack(prefix)[0]))
            # Waking from sleep takes longer than a compiled step, so wait awake for a moment.
            deadline = time.perf_counter() + _SPIN_SECONDS
            while not poller.poll(0) and time.perf_counter() < deadline:
                os.sched_yield()
    raise EOFError


def _build(spec: dict[str, Any], config: Config) -> VecEnv:
    config.add_envs()
    levels = spec["levels"]
    make = functools.partial(
        make_vec,
        spec["id"],
        spec["num_envs"],
        seed=spec["seed"],
        autoreset=spec["autoreset"],
        env_kwargs=spec["env_kwargs"],
        levels=range(*levels) if isinstance(levels, tuple) else levels,
        workers=config.workers,
    )
    # "auto" would run one Python env in this process, and with a timeout would take no kernel.
    if spec["num_envs"] > 1:
        with contextlib.suppress(Exception):  # no kernel fits, or the next try says what is wrong
            return make(backend="compiled")
    try:
        return make(backend="process", timeout=config.timeout)
    except UsageError as error:
        # The catalogue's advice to import a package is not for a client.
        advice = "; the server's operator can add one with --import or --env"
        raise UsageError(str(error).replace(IMPORT_HINT, advice)) from None


def _description(envs: VecEnv, served: Served) -> dict[str, Any]:
    settings = envs.describe()
    if isinstance(levels := settings["levels"], range):
        settings["levels"] = {"start": levels.start, "stop": levels.stop, "step": levels.step}
    return {
        "instance": served.instance,
        "id": settings["env"],
        "num_envs": envs.num_envs,
        "autoreset": settings["autoreset"],
        "observation_space": described(envs.single_observation_space),
        "action_space": described(envs.single_action_space),
        "settings": Speller(tagged=False, lenient=True)(settings),
    }


def _failure(error: Exception) -> Reply:
    if isinstance(error, UsageError | EnvError):
        return refusal_of(error).reply()
    traceback.print_exception(error)
    return Refusal(500, "server_error", summary(error)).reply()
