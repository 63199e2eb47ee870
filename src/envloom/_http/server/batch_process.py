"""The program of a batch's own process, which holds the envs and writes its replies.

With a process for each batch, what one batch costs (imports, compiling, a reply of many megabytes,
a crash) holds up no other. The process ends when its standard input closes, so it also ends if the
server dies. ``process_handle`` is the server's side, and describes the messages.
"""

from __future__ import annotations

import contextlib
import os
import pickle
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
from envloom._data.space_json import decode_floats
from envloom._envs.catalogue import IMPORT_HINT
from envloom._http.server.config import Config
from envloom._http.server.memory import keep_freed_memory
from envloom._http.server.models import Spec
from envloom._http.server.served_agents import ServedAgents
from envloom._http.server.served_batch import Progress, ServedBatch
from envloom._http.wire.messages import ANSWER_SIZES, Call, Refusal, Reply, refusal_of
from envloom._multi.either import make_either
from envloom._multi.multi_env import MultiEnv
from envloom._util.errors import EnvError, UsageError, summary

_SPIN_SECONDS = 0.001
_MAX_PARTS = 1000  # buffers that one sendmsg can take


def main(fd: int) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a background group may print to the terminal
    os.set_inheritable(fd, False)
    keep_freed_memory()
    with contextlib.ExitStack() as closing, contextlib.suppress(KeyboardInterrupt):
        threading.Thread(target=_interrupt_at_end_of_input, daemon=True).start()
        # The socket ends, perhaps within a message, only if the server has died.
        with contextlib.suppress(ConnectionError, EOFError, pickle.UnpicklingError):
            _serve(socket.socket(fileno=fd), closing)
        while True:  # wait for the interrupt here, so that it cannot come while the envs close
            signal.pause()


def _interrupt_at_end_of_input() -> None:
    """Interrupts even a wait for a stuck env. Unlike a kill, this lets the other envs close."""
    os.read(sys.stdin.fileno(), 1)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _serve(server: socket.socket, closing: contextlib.ExitStack) -> None:
    """The first message says what to build, and the rest are calls. Each gets one answer."""
    messages = _messages(server)
    config, spec = next(messages)
    try:
        closing.enter_context(envs := _build(spec, config))
        batch = (ServedAgents if isinstance(envs, MultiEnv) else ServedBatch)(envs, config)
        reply = Reply(201)
    except Exception as error:
        _send(server, _failure(error), None)
        return
    while True:
        _send(server, reply, batch.take_progress())
        call = Call(*next(messages))
        try:
            reply = batch.answer(call)
        except Exception as error:
            reply = _failure(error)


def _send(server: socket.socket, reply: Reply, progress: Progress | None) -> None:
    head = pickle.dumps((reply.status, reply.content_type, reply.headers, progress))
    size = len(reply.body) + sum([array.nbytes for array in reply.arrays])
    parts: list[Any] = [ANSWER_SIZES.pack(len(head), size) + head, reply.body, *reply.arrays]
    sent = server.sendmsg(parts[:_MAX_PARTS])
    if sent < len(parts[0]) + size:  # there were too many parts, or a signal came
        server.sendall(b"".join(parts)[sent:])


def _messages(server: socket.socket) -> Iterator[Any]:
    poller = select.poll()
    poller.register(server, select.POLLIN)
    with open(server.fileno(), "rb", closefd=False) as file:
        while True:
            yield pickle.load(file)
            # Waking from a blocking read takes longer than a compiled step, so poll for a moment.
            deadline = time.perf_counter() + _SPIN_SECONDS
            while not poller.poll(0) and time.perf_counter() < deadline:
                os.sched_yield()


def _build(spec: Spec, config: Config) -> VecEnv | MultiEnv:
    config.add_envs()
    kwargs = decode_floats(spec.env_kwargs or {})
    given = {"groups": spec.groups, "state": spec.state}
    of_agents = {name: value for name, value in given.items() if value is not None}
    arguments: dict[str, Any] = {
        "seed": spec.seed,
        "autoreset": spec.autoreset,
        "levels": spec.level_sequence(),
        "workers": config.workers,
    }
    # backend="auto" does not suit a server. With a timeout it would take no compiled kernel, and
    # with none it would run a single Python env in this process, where nothing can stop it.
    if spec.num_envs > 1 and not of_agents:
        with contextlib.suppress(Exception):  # no kernel fits, or the next try says what is wrong
            return make_vec(
                spec.id, spec.num_envs, env_kwargs=kwargs, backend="compiled", **arguments
            )
    arguments |= {"backend": "process", "timeout": config.timeout}
    try:
        return make_either(spec.id, spec.num_envs, kwargs, of_agents=of_agents, **arguments)
    except UsageError as error:
        # The catalogue advises importing a package, which a client cannot do.
        advice = "; the server's operator can add one with --import or --env"
        raise UsageError(str(error).replace(IMPORT_HINT, advice)) from None


def _failure(error: Exception) -> Reply:
    if isinstance(error, UsageError | EnvError):
        return refusal_of(error).reply()
    traceback.print_exception(error)
    return Refusal(500, "server_error", summary(error)).reply()
