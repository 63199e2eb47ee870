"""Who may call the server, what a client may ask for, the limits, the leases, and the end."""

import concurrent.futures
import functools
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import serving
from envs import Counter, Faulty
from scripts import ENVIRONMENT, all_end
from serving import wait_for
from serving_envs import Exotic, Puppet

import envloom
from envloom._http.server.guard import is_loopback

TOKEN = "open-sesame"


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strict")
    (folder / "mine.py").write_text("import gymnasium\ngymnasium.register('Mine-v0', 'envs:Goal')")
    flags = "--max-batches 2 --max-envs 5 --max-body 2000 --workers 1 --allow-host Box.test"
    with serving.running(
        folder, *flags.split(), "--import", "mine", "--trust", "note", token=TOKEN
    ) as server:
        yield server


def test_the_token(strict):
    for wrong in (None, "Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer \xe9"):
        for method, path in [("GET", "/v1/envs"), ("POST", "/v1/envs"), ("DELETE", "/v1/envs/a")]:
            reply = strict.ask(method, path, headers={"Authorization": wrong})
            assert reply.refusal == (401, "wrong_token")
            assert reply.headers["www-authenticate"] == "Bearer"
    assert strict.ask("GET", "/v1/envs").status == 200
    assert strict.ask("GET", "/", headers={"Authorization": None}).status == 200
    assert strict.ask("GET", "/openapi.json").json["security"] == [{"token": []}]
    with pytest.raises(envloom.UsageError, match="token is missing or wrong"):
        envloom.connect(strict.url, "any")


def test_a_web_page_cannot_drive_it(server, strict):
    def status(on=server, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return on.ask("GET", "/v1/envs", headers=headers).status

    for host in ("localhost:9", "LOCALHOST", "127.0.0.1", "[::1]:80"):
        assert status(Host=host) == status(Host=host, Origin=f"http://{host}") == 200
    for host in ("page.test", "localhost.page.test", "127.0.0.1.test", "a@localhost", "box.test"):
        assert status(Host=host) == status(Host=host, Origin=f"http://{host}") == 403
    assert status(strict, Host="box.test:1") == 200
    for origin in ("http://page.test", "null", "http://127.0.0.1:1", server.url + ".test"):
        assert status(Origin=origin) == 403
    assert status(Sec_Fetch_Site="cross-site") == status(Sec_Fetch_Site="same-site") == 403
    assert status(Sec_Fetch_Site="same-origin") == 200
    form = server.ask("POST", "/v1/envs", {"id": "Taxi-v4"}, headers={"Content-Type": "text/plain"})
    assert form.refusal == (415, "bad_content_type")


def test_what_counts_as_loopback():
    assert all(map(is_loopback, ["127.0.0.1", "127.8.8.8", "::1", "localhost"]))
    assert not any(map(is_loopback, ["", "0", "0.0.0.0", "::", "192.0.2.1", "localhost.test"]))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        # The server does not know 127.1 for loopback, so even a broken check would expose nothing.
        ("--host 127.1 --port {port}", "needs a token"),
        ("--env mine=envs:Absent", "--env mine=envs:Absent cannot be loaded"),
        ("--env envs:Counter", "must be NAME=module:factory"),
        ("--lease 0", "--lease must be"),
        ("--port {port}", "cannot listen"),
    ],
)
def test_a_wrong_flag_gets_one_line(server, flags, message):
    command = [*serving.COMMAND, *flags.format(port=server.port).split()]
    environment = {**ENVIRONMENT, "ENVLOOM_TOKEN": ""}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=100)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


def test_no_module_is_imported_and_no_path_is_taken_for_a_client(server):
    (server.folder / "trap.py").write_text("open('sprung', 'w')")
    specs = [{"id": "trap:Env-v0"}] + [
        {"id": "Ant-v5", "env_kwargs": kwargs}
        for kwargs in (
            *({key: "ant"} for key in ("xml_file", "modelPath", "logdir", "env_id", "filename")),
            *({"a": text} for text in ("./trap.py", "trap.py", "~", "trap:Env", "a\\b", "<a>")),
            {"xml_file": 0},
            {"a": [{"b": {"rom_path": "x"}}]},
            {"a": {"b/c": 1}},
            {"render_mode": "human"},
        )
    ]
    for spec in specs:
        assert server.ask("POST", "/v1/envs", spec).refusal == (403, "forbidden"), spec
    assert not (server.folder / "sprung").exists()


def test_the_operator_adds_envs_and_trusts_keys(strict):
    with strict.make("Mine-v0") as batch:
        harmless = {"goal": 4, "profile": "8x8", "direction": "Go left. Then stop."}
        assert batch.post("/reset", {"options": harmless}).json["obs"] == [[4]]
        assert batch.put("/options", {"options": {"note": ["a/b.c"]}}).status == 204
        for reply in (
            batch.put("/options", {"options": {"other": ["a/b.c"]}}),
            batch.post("/reset", {"options": [{"other": "a/b.c"}]}),
            batch.post("/reset?tagged=true", {"options": {"other": {"$bytes": "YS9i"}}}),
        ):
            assert reply.refusal == (403, "forbidden")
            assert "--trust other" in reply.message
        for pid in batch.pids():
            assert TOKEN not in psutil.Process(pid).environ().values()


def test_limits_on_batches_and_envs(strict):
    def refusal(num_envs):
        return strict.ask("POST", "/v1/envs", strict.spec(Counter, num_envs)).refusal

    assert refusal(10**30) == (400, "too_many_envs")
    with strict.make(Counter, 4) as first:
        assert refusal(2) == (429, "too_many_envs")
        with concurrent.futures.ThreadPoolExecutor() as pool:  # those being built count too
            spec = strict.spec(Counter)
            replies = list(pool.map(lambda _: strict.ask("POST", "/v1/envs", spec), range(3)))
        assert sorted(reply.status for reply in replies) == [201, 429, 429]
        assert refusal(1) == (429, "too_many_batches")
        assert first.put("", strict.spec(Counter, 5)).refusal == (429, "too_many_envs")
        assert first.put("", strict.spec(Counter, 4)).status == 200
    for name in strict.names():
        strict.ask("DELETE", f"/v1/envs/{name}")


def test_limits_on_bodies(strict, server):
    head = f"POST /v1/envs/a/step HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"
    chunks = "Transfer-Encoding: chunked\r\n\r\n" + f"400\r\n{'x' * 1024}\r\n" * 2
    for rest in ("Content-Length: 999999999999\r\n\r\n", chunks):  # neither body ever ends
        with socket.create_connection(("127.0.0.1", strict.port), timeout=60) as link:
            link.sendall((head + rest).encode())
            assert link.recv(12) == b"HTTP/1.1 413"
    with socket.create_connection(("127.0.0.1", strict.port), timeout=60) as link:
        link.sendall(b"GET / HTTP/1.1\r\nLong: ".ljust(2**16 + 1, b"x"))
        assert link.recv(12) == b"HTTP/1.1 431"
    for depth in (31, 100_000):
        body = b'{"id": "a", "env_kwargs": {"a": %s}}' % (b"[" * depth + b"]" * depth)
        assert "nested more than 32" in server.ask("POST", "/v1/envs", body).message


def test_limits_on_members_are_published_and_enforced(server):
    document = server.ask("GET", "/openapi.json").json
    spec = document["components"]["schemas"]["Spec"]["properties"]
    render = document["paths"]["/v1/envs/{name}/render"]["get"]["parameters"]
    [columns] = [parameter["schema"] for parameter in render if parameter["name"] == "columns"]
    assert (spec["id"]["maxLength"], spec["name"]["anyOf"][0]["maxLength"]) == (200, 64)
    assert (columns["minimum"], columns["maximum"]) == (1, 500)

    def code(**members):  # a body that passes every check is refused for its size, at no cost
        return server.ask("POST", "/v1/envs", {"id": "a", "num_envs": 10**9} | members).refusal[1]

    assert code(id="a" * 200) == code(name="a" * 64) == "too_many_envs"
    assert code(id="a" * 201) == code(name="a" * 65) == code(name="..") == "bad_request"
    with server.make(Exotic) as batch:
        batch.post("/reset")
        replies = [batch.get(f"/render?format=text&columns={n}") for n in (0, 1, 500, 501)]
        assert [reply.status for reply in replies] == [400, 200, 200, 400]
        assert "columns is 501" in replies[-1].message


def test_a_lease_ends_for_vanished_clients_but_not_during_a_step_or_a_connection(tmp_path):
    gate, closed = tmp_path / "gate", tmp_path / "closed"
    with (
        serving.running(tmp_path, "--lease", "2") as server,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        envs = server.make(Counter, name="connected").connect()
        slow = server.make(functools.partial(Puppet, gate), name="slow")
        slow.post("/reset")
        stepping = pool.submit(slow.post, "/step", {"actions": [1]})
        left = server.make(functools.partial(Counter, closed=closed), name="left")
        pids = left.pids()
        wait_for(lambda: left.get("/render").status in (404, 410))  # watching holds no lease
        assert all_end(pids)
        assert closed.read_text() == "x"
        assert server.names() == ["connected", "slow"]
        gate.touch()
        assert stepping.result().json["obs"] == [[1]]
        assert slow.post("/step", {"actions": [0]}).json["obs"] == [[2]]
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(2.5)
        server.process.send_signal(signal.SIGCONT)
        time.sleep(0.3)  # for the search for idle batches
        assert len(envs.reset()) == 1
        del envs
        wait_for(lambda: not server.names())


@pytest.mark.parametrize(
    ("how", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130), (signal.SIGKILL, -9)]
)
def test_a_signal_closes_every_batch_even_with_an_env_stuck(tmp_path, how, code):
    gate, closed = tmp_path / "gate", tmp_path / "closed"
    with serving.running(tmp_path) as server, concurrent.futures.ThreadPoolExecutor() as pool:
        idle = pool.submit(server.make, functools.partial(Counter, closed=closed), 2)
        stuck = server.make(functools.partial(Puppet, gate))
        idle.result()
        stuck.post("/reset")
        stepping = pool.submit(stuck.post, "/step", {"actions": [1]})
        wait_for(gate.with_suffix(".reached").exists)
        pids = [child.pid for child in psutil.Process(server.process.pid).children(recursive=True)]
        server.process.send_signal(how)
        assert server.process.wait(60) == code
        assert all_end(pids, 30 if how == signal.SIGKILL else 0)
        assert closed.read_text() == "xx"
        if how != signal.SIGKILL:
            assert stepping.result().refusal == (503, "stopping")


def test_a_stuck_env_times_out_and_closed_batches_leave_no_descriptors(tmp_path):
    with serving.running(tmp_path, "--timeout", "1") as server:
        process = psutil.Process(server.process.pid)
        server.names()
        time.sleep(0.1)
        before = process.num_fds()
        with server.make(functools.partial(Faulty, "hang", "reset")) as batch:
            reply = batch.post("/reset")
            assert reply.refusal == (422, "env_error")
            assert "timeout" in reply.message
        wait_for(lambda: process.num_fds() <= before)
        assert len(process.children(recursive=True)) == 1  # the one that waits for the next batch


def test_the_client_is_loaded_on_use_and_needs_no_extra(server):
    source = """
import sys
for name in ("starlette", "uvicorn", "httptools", "msgspec", "PIL"):
    sys.modules[name] = None  # so that importing it fails

from envloom import connect

def loaded():
    return [name in sys.modules for name in ("http.client", "envloom._http.client.attach")]

print(loaded())
with connect(*sys.argv[1:]) as envs:
    envs.reset()
    print(envs.step([0, 0]).obs.tolist())
print(loaded(), [name for name in sys.modules if name.startswith("envloom._http.server")])
"""
    with server.make(Counter, 2) as batch:
        command = [sys.executable, "-c", source, server.url, batch.name]
        result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == ["[False, False]", "[[1.0], [1.0]]", "[True, True] []"]
