"""A real `envloom serve` for the tests, and a plain HTTP client for it."""

import contextlib
import http.client
import itertools
import json
import subprocess
import sys
import time
import urllib.parse
from typing import NamedTuple

import cloudpickle
import safetensors.numpy
from scripts import ENVIRONMENT

import envloom

TENSORS = "application/x-safetensors"
COMMAND = [sys.executable, "-m", "envloom", "serve"]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not come about"
        time.sleep(0.02)


def _refuse(word):
    raise AssertionError(f"{word} is not JSON")


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        assert self.headers["content-type"] == "application/json"
        return json.loads(self.body, parse_constant=_refuse)

    @property
    def tensors(self):
        assert self.headers["content-type"] == TENSORS, self.body
        return safetensors.numpy.load(self.body)

    @property
    def header(self):
        return json.loads(self.body[8 : 8 + int.from_bytes(self.body[:8], "little")])

    @property
    def refusal(self):
        assert self.status >= 400, self.body[:200]
        return self.status, self.json["error"]["code"]

    @property
    def message(self):
        return self.json["error"]["message"]


class Server:
    def __init__(self, process, folder, token):
        self.process, self.folder, self.token = process, folder, token
        line = process.stdout.readline()
        assert line.startswith("serving at http://127.0.0.1:"), self.log()
        self.url = line.split()[-1]
        self.port = urllib.parse.urlsplit(self.url).port
        self._numbers = itertools.count()

    def log(self):
        return (self.folder / "log").read_text()

    def ask(self, method, path, body=None, *, binary=False, headers=None, timeout=120):
        """A body that is not bytes goes as JSON. A header that is None is left out."""
        sent = {"Authorization": self.token and f"Bearer {self.token}"}
        sent |= {"Accept": TENSORS if binary else None, "Content-Type": "application/json"}
        sent = {name: value for name, value in (sent | (headers or {})).items() if value}
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=timeout)
        with contextlib.closing(connection):
            connection.request(method, path, data, sent)
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def spec(self, env, num_envs=1, **members):
        """A factory reaches the server as a file in the operator's folder, not over the network."""
        if not isinstance(env, str):
            number = next(self._numbers)
            (self.folder / f"{number}.factory").write_bytes(cloudpickle.dumps(env))
            env, members["env_kwargs"] = (
                "filed",
                {"number": number, **members.get("env_kwargs", {})},
            )
        return {"id": env, "num_envs": num_envs, **members}

    def make(self, env, num_envs=1, **members):
        reply = self.ask("POST", "/v1/envs", self.spec(env, num_envs, **members))
        assert reply.status == 201, reply.body
        return Batch(self, reply)

    def make_vec(self, env, num_envs, *, backend=None, workers=None, **members):
        """As `envloom.make_vec`, through `connect`. Closing it closes the served batch too."""
        batch = self.make(env, num_envs, **members)
        envs = batch.connect()
        detach = envs.close
        envs.close = lambda: (detach(), batch.close())
        return envs

    def names(self):
        return [batch["name"] for batch in self.ask("GET", "/v1/envs").json["envs"]]


class Batch:
    def __init__(self, server, reply):
        self.server, self.about = server, reply.json
        self.name, self.path = self.about["name"], reply.headers["location"]

    def get(self, route="", **arguments):
        return self.server.ask("GET", self.path + route, **arguments)

    def post(self, route, body=None, **arguments):
        return self.server.ask("POST", self.path + route, body, **arguments)

    def put(self, route, body=None, **arguments):
        return self.server.ask("PUT", self.path + route, body, **arguments)

    def pids(self):
        return self.get("/status").json["pids"]

    def connect(self, **arguments):
        return envloom.connect(self.server.url, self.name, token=self.server.token, **arguments)

    def close(self):
        return self.server.ask("DELETE", self.path)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


@contextlib.contextmanager
def running(folder, *flags, token=None):
    """A server on a free port of loopback. It must have logged no exception of its own."""
    command = [*COMMAND, "--port", "0", "--env", "filed=serving_envs:filed", *flags]
    environment = {**ENVIRONMENT, "ENVLOOM_TOKEN": token or "", "SDL_VIDEODRIVER": "dummy"}
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(
            command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process,
    ):
        try:
            server = Server(process, folder, token)
            yield server
            process.terminate()
            process.wait(60)
        finally:
            process.kill()
    assert "Traceback" not in server.log(), server.log()
