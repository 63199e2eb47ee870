"""What lies between a client and the server: proxies, requests that stall, and huge replies."""

import contextlib
import functools
import http.client
import http.server
import json
import socket
import threading
import time

import numpy as np
import pytest
import safetensors.numpy
import serving
from serving import TENSORS, wait_for
from serving_envs import Puppet, Talker

import envloom
from envloom._http.client import transport

PATIENCE = 0.4


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--workers", "1", "--lease", "30", "--read-timeout", str(PATIENCE)]
    with serving.running(tmp_path_factory.mktemp("network"), *flags) as running:
        yield running


@pytest.fixture(scope="module")
def puppets(server, tmp_path_factory):
    gate = tmp_path_factory.mktemp("puppets") / "gate"
    with server.make(functools.partial(Puppet, gate), 2) as batch:
        batch.gate = gate
        yield batch


class Forwarder(http.server.BaseHTTPRequestHandler):
    """A reverse proxy. Each request takes one of its server's `mishaps`, while there are any.

    A mishap says whether the request still reaches envloom, and gives the status that the client
    gets in place of the reply, or `None` to hang up.
    """

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward(self):
        proxy, body = self.server, self.rfile.read(int(self.headers["content-length"]))
        arrives, status = proxy.mishaps.pop(0) if proxy.mishaps else (True, 0)
        headers, answer = {}, b"<h1>Bad Gateway</h1>"
        if arrives:
            reply = proxy.behind.ask(self.command, self.path, body, headers=dict(self.headers))
        if status == 0:
            status, headers, answer = reply.status, dict(reply.headers), reply.body
        if status is None:
            self.close_connection = True
            return
        if "etag" in headers:
            headers["etag"] = proxy.rewrite(headers["etag"])
        self.send_response_only(status)
        for name, value in (headers | {"content-length": len(answer)}).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST = do_PUT = forward


@pytest.fixture
def proxy(server, monkeypatch):
    monkeypatch.setattr(transport, "_PAUSES", (0, 0, 0))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Forwarder) as proxy:
        proxy.behind, proxy.mishaps, proxy.rewrite = server, [], str
        proxy.url = f"http://127.0.0.1:{proxy.server_port}"
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield proxy
        proxy.shutdown()


@pytest.mark.parametrize("status", [None, 408, 429, 502, 503, 504, 524])
def test_a_lost_reply_is_fetched_again_and_the_env_steps_once(proxy, puppets, status):
    tries = 2 if status is None else 4
    proxy.mishaps = [(False, status)]
    with envloom.connect(proxy.url, puppets.name) as envs:
        proxy.mishaps = [(True, status)]
        envs.reset()
        for count, arrives in enumerate([True, False], 1):
            proxy.mishaps = [(arrives, status)] * (tries - 1)
            assert envs.step([0, 0]).obs.tolist() == [[count]] * 2
        proxy.mishaps = [(True, status)]
        envs.send([0, 0])
        assert envs.recv().obs.tolist() == [[3]] * 2

        proxy.mishaps = [(True, status)] * tries
        with pytest.raises(ConnectionError, match=f"no answer from.*{status or ''}"):
            envs.step([0, 0])
        assert puppets.get("/observe").json["obs"] == [[4], [4]]
        assert envs.reset().obs.tolist() == [[0], [0]]


@pytest.mark.parametrize("status", [401, 404])
def test_a_move_is_still_the_clients_own_after_a_proxys_refusal(proxy, puppets, status):
    with envloom.connect(proxy.url, puppets.name) as envs:
        envs.reset()
        proxy.mishaps = [(True, 502), (False, status)]
        with pytest.raises(ConnectionError, match=str(status)):
            envs.step([0, 0])
        assert envs.reset().obs.tolist() == [[0], [0]]


@pytest.mark.parametrize("rewrite", [lambda tag: f"W/{tag}", lambda tag: f'{tag[:-1]}-gzip"'])
def test_an_etag_that_a_proxy_has_changed_still_tells_who_moved(proxy, puppets, rewrite):
    proxy.rewrite = rewrite
    with envloom.connect(proxy.url, puppets.name) as envs:
        envs.reset()
        assert envs.step([0, 0]).obs.tolist() == envs.observe().obs.tolist() == [[1], [1]]
        headers = {"If-Match": f'"other", {rewrite(puppets.get().headers["etag"])}'}
        assert puppets.post("/step", {"actions": [0, 0]}, headers=headers).status == 200
        assert puppets.post("/step", {"actions": [0, 0]}, headers=headers).refusal == (412, "moved")
        with pytest.raises(envloom.UsageError, match="another client has moved"):
            envs.step([0, 0])


def test_the_lease_is_kept_through_a_weakened_etag(proxy, puppets):
    replies = []
    proxy.rewrite = lambda tag: replies.append(tag) or f"W/{tag}"
    with envloom.connect(proxy.url, puppets.name) as envs:
        replies.clear()
        envs._session.backend.keep_lease(puppets.about["instance"], 0.04)
        wait_for(lambda: len(replies) >= 3, 10)


def test_a_proxy_that_drops_the_etag_is_named_and_none_may_cache(proxy, puppets):
    proxy.rewrite = lambda tag: None
    with pytest.raises(ConnectionError, match=r"no ETag.*proxy"):
        envloom.connect(proxy.url, puppets.name)
    assert "no-store" in puppets.get("/status").headers["cache-control"]


def head(batch, length):
    line = f"POST {batch.path}/step HTTP/1.1\r\nHost: localhost\r\n"
    return f"{line}Content-Length: {length}\r\n\r\n".encode()


def dial(server, data):
    link = socket.create_connection(("127.0.0.1", server.port), timeout=10)
    link.sendall(data)
    return link


def test_a_request_that_stalls_gets_408_and_moves_nothing(server, puppets):
    etag = puppets.post("/reset").headers["etag"]
    chunked = head(puppets, 0).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked")
    stalls = [
        (head(puppets, 99) + b'{"actions": [0, 0]}', [408]),
        (chunked + b'13\r\n{"actions": [0, 0]}\r\n', [408]),
        (head(puppets, 99)[:40], [408]),
        (b"GET /v1/health HTTP/1.1\r\nHost: localhost\r\n\r\n" + head(puppets, 9), [200, 408]),
        (head(puppets, 10**9), [413]),  # It has had its answer, so it is only hung up on.
    ]
    for link, statuses in [(dial(server, data), statuses) for data, statuses in stalls]:
        with link, link.makefile("rb") as file:
            replies = file.read().split(b"HTTP/1.1 ")[1:]
        assert [int(reply[:3]) for reply in replies] == statuses
        assert (b'"code":"too_slow"' in replies[-1]) == (408 in statuses)
    assert puppets.get().headers["etag"] == etag


def test_a_slow_upload_a_slow_env_and_an_idle_connection_are_no_stall(server, puppets):
    puppets.post("/reset")
    body = b'{"actions": [1, 0]}'
    with dial(server, head(puppets, len(body))) as link:
        for byte in body:
            time.sleep(PATIENCE / 12)
            link.sendall(bytes([byte]))
        time.sleep(1.5 * PATIENCE)
        puppets.gate.touch()
        for count in (1, 2):
            with contextlib.closing(http.client.HTTPResponse(link)) as response:
                response.begin()
                assert json.loads(response.read())["obs"] == [[count]] * 2
            time.sleep(1.5 * PATIENCE if count == 1 else 0)
            link.sendall(head(puppets, len(body)) + body if count == 1 else b"")


def test_infos_too_large_for_a_header_travel_as_a_tensor(server):
    # A quote takes two bytes in JSON, and four in the header, whose limit is 100 million.
    text = '"' * 25_000_000
    with server.make(Talker) as batch:
        batch.post("/reset")
        reply = batch.post("/step", {"actions": [[len(text)]]}, binary=True)
        assert reply.header["__metadata__"] == {"info": "", "obs": '["said"]'}
        assert json.loads(reply.tensors["info"].tobytes()) == [{"text": text}]
        with batch.connect() as envs:
            assert envs.observe().info[0] == {"text": text}

        tensors = {"actions": np.array([[3]]), "fields": np.frombuffer(b'"info"', np.uint8)}
        body = safetensors.numpy.save(tensors, {"fields": ""})
        reply = batch.post("/step", body, headers={"Content-Type": TENSORS})
        assert reply.json == {"info": [{"text": '"""'}]}
