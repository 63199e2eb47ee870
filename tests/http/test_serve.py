"""The routes and the wire formats, through plain HTTP."""

import concurrent.futures
import functools
import io
import json
import os
import signal

import jsonschema
import numpy as np
import openapi_spec_validator
import pytest
import safetensors.numpy
from envs import Counter, Goal, Returns, Sampler
from gymnasium import spaces
from oracle import derived_seed, row_of
from PIL import Image
from scripts import all_end
from serving import TENSORS, wait_for
from serving_envs import LARGE, DiesDrawing, Exotic, Puppet

import envloom

pytestmark = pytest.mark.xdist_group("serve")

AS_TENSORS = {"Content-Type": TENSORS}
ACTIONS = {"push": [[1.5, "-Infinity"], [0, 0]], "say": [["hi", "ho"]]}


@pytest.fixture(scope="module")
def exotic(server):
    with server.make(Exotic, 2, seed=0, name="odd name?") as batch:
        yield batch


@pytest.fixture(scope="module")
def puppets(server, tmp_path_factory):
    gate = tmp_path_factory.mktemp("puppets") / "gate"
    with server.make(functools.partial(Puppet, gate), 2) as batch:
        batch.gate = gate
        yield batch


def check_safetensors_field(reply, name, value):
    """Only infos that are all empty, and a final_obs with no rows, may be left out."""
    tensors, metadata = reply.tensors, reply.header.get("__metadata__", {})
    if name.endswith("info"):
        infos = {key: json.loads(text) for key, text in metadata.items()}
        assert (infos, list(tensors)) == ({name: list(value)} if any(value) else {}, ["env_id"])
    elif name == "final_obs" and not len(value):
        assert list(tensors) == ["env_id"]
    else:
        expected = value.astype(np.uint8) if value.dtype == bool else value
        np.testing.assert_array_equal(tensors[name], expected, err_msg=name, strict=True)


@pytest.mark.parametrize("env", ["Pendulum-v1", "CliffWalking-v1"])  # the second has infos
def test_a_served_batch_plays_as_a_local_one(server, env):
    members = {"seed": 5, "levels": {"stop": 50}, "env_kwargs": {"max_episode_steps": 4}}
    local = envloom.make_vec(env, 3, backend="serial", **members | {"levels": range(50)})
    with local, server.make(env, 3, **members) as batch:
        assert batch.about["settings"]["levels"] == {"start": 0, "stop": 50, "step": 1}
        step, reply = local.reset(), batch.post("/reset")
        for turn in range(10):
            for name, value in step.as_dict().items():
                value = getattr(step[step.done], name) if name.startswith("final_") else value
                expected = list(value) if name.endswith("info") else value.tolist()
                if name != "prev_obs":
                    assert reply.json[name] == expected, name
                # With env_id, the reply has a tensor even if this field is left out.
                binary = batch.get(f"/observe?fields=env_id,{name}", binary=True)
                check_safetensors_field(binary, name, value)
            assert "prev_obs" not in reply.json
            sample = batch.get("/sample", binary=turn % 2)
            kind = {"Content-Type": sample.headers["content-type"]}
            step = local.step(local.sample_actions())
            reply = batch.post("/step", sample.body, headers=kind)
        about = batch.get().json
        assert (about["seq"], about["env_steps"], about["episodes"]) == (10, 30, 6)
        assert len(about["returns"]) == 6
        assert batch.get("/status").json["seeds"] == [derived_seed(5, i) for i in range(3)]
        assert batch.put("/next_levels", {"levels": [7, 50, 9]}).refusal == (400, "bad_request")
        assert batch.put("/next_levels", {"levels": [9, 7], "env_ids": [2, 0]}).status == 204
        assert batch.post("/reset", {"env_ids": [0, 2]}).json["level"] == [7, 9]


def test_spaces_come_as_structured_json(exotic):
    def box(shape, dtype, low, high):
        return {"kind": "box", "shape": shape, "dtype": dtype, "low": low, "high": high}

    space = exotic.about["observation_space"]
    assert (space["kind"], space["keys"]) == ("dict", ["image", "far", "pair", "lit", "word"])
    assert space["spaces"]["image"] == box([5, 4, 3], "uint8", 0, 255)
    assert space["spaces"]["far"] == box([2], "float64", ["-Infinity", 0], "Infinity")
    discrete = {"kind": "discrete", "shape": [], "dtype": "int64", "n": 3, "start": 0}
    parts = [box([], "int64", 0, LARGE + 9), discrete]
    assert space["spaces"]["pair"] == {"kind": "tuple", "spaces": parts}
    assert exotic.get().json["observation_space"] == space


def test_json_is_nested_strict_and_exact(exotic):
    exotic.post("/reset")
    step = exotic.post("/step", {"actions": ACTIONS}).json
    assert step["obs"] == {
        "image": [(np.arange(60) * 4 + 1).reshape(5, 4, 3).tolist()] * 2,
        "far": [["-Infinity", 0.1]] * 2,
        "pair": [[LARGE + 1] * 2, [1, 1]],
        "lit": [[True, True]] * 2,
        "word": ["w1", "w1"],
    }
    assert step["action"] == ACTIONS
    assert step["reward"] == [float(np.float32(0.1))] * 2
    heard = {"push": [1.5, "-Infinity"], "say": ["hi"]}
    assert step["info"][0] == {
        "heard": heard,
        "gap": "NaN",
        "7": 1,
        "odd": {"$repr": "range(0, 3)"},
    }
    assert (step["final_obs"]["word"], step["final_info"]) == ([], [])


def test_safetensors_has_dotted_names_bytes_for_flags_and_the_done_rows_only(exotic):
    exotic.post("/reset")
    one = {"actions": {"push": [[0, 0]], "say": [["a"]]}, "env_ids": [1]}
    reply = exotic.post("/step", one, binary=True)
    assert not [name for name in reply.tensors if name.startswith("final_")]
    arrays = {"actions.push": np.ones((2, 2)), "env_ids": np.array([1, 0], np.uint8)}
    body = safetensors.numpy.save(arrays, {"actions.say.0": '["b", "c"]', "format": "pt"})
    reply = exotic.post("/step", body, binary=True, headers=AS_TENSORS)
    tensors, header = reply.tensors, reply.header
    assert tensors["env_id"].tolist() == [1, 0]
    assert (header["done"]["dtype"], tensors["done"].tolist()) == ("U8", [1, 0])
    assert "BOOL" not in {entry.get("dtype") for entry in header.values()}
    assert tensors["obs.pair.0"].tolist() == [LARGE, LARGE + 1]
    assert tensors["final_obs.pair.0"].tolist() == [LARGE + 2]
    assert tensors["final_obs.image"].shape == (1, 5, 4, 3)
    texts = {name: json.loads(text) for name, text in header["__metadata__"].items()}
    assert (texts["obs.word"], texts["final_obs.word"]) == (["w0", "w1"], ["w2"])
    assert [info["heard"]["say"] for info in texts["final_info"]] == [["b"]]


def test_the_client_names_its_fields(exotic):
    assert list(exotic.post("/reset?fields=reward,first").json) == ["reward", "first"]
    fields = ["prev_obs", "flags", "reward64"]
    step = exotic.post("/step", {"actions": ACTIONS, "fields": fields}).json
    assert (step["prev_obs"]["word"], step["flags"]) == (["w0"] * 2, [0, 0])
    assert step["reward64"] == [0.1, 0.1]
    wrong = exotic.post("/step?fields=rewards", {"actions": ACTIONS})
    assert wrong.refusal == (400, "bad_request")
    assert "'rewards'" in wrong.message
    assert "terminated, truncated" in wrong.message  # it lists the fields that there are
    assert exotic.get("/observe?fields=episode_length&env_ids=1").json == {"episode_length": [1]}


def test_actions_with_no_fixed_shape_reach_the_env_from_plain_json(server):
    small = spaces.Box(0, 9, (2,), np.int16)
    action_space = spaces.Dict(
        {
            1: spaces.Sequence(spaces.Tuple([small, spaces.Text(3)])),
            2: spaces.Sequence(spaces.Dict(a=small), stack=True),
            3: spaces.OneOf([spaces.Discrete(3), spaces.Box(0, 1, (1,))]),
            4: spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
        }
    )
    factory = functools.partial(Sampler, spaces.Discrete(2), action_space)
    with (
        server.make(factory, 2, seed=1) as batch,
        envloom.make_vec([factory] * 2, seed=1, backend="serial") as local,
    ):
        local.reset()
        batch.post("/reset")
        for _ in range(5):
            assert batch.post("/step", batch.get("/sample").body).status == 200
            with batch.connect() as envs:
                expected, heard = local.sample_actions(), envs.observe().final_info
            for row, info in enumerate(heard):
                assert repr(info["action"]) == repr(row_of(action_space, expected, row))


def test_pictures(exotic, puppets):
    exotic.post("/reset")
    exotic.post("/step", {"actions": {"push": [[0, 0]], "say": [["a"]]}, "env_ids": [1]})
    frame = (np.arange(60, dtype=np.uint8) * 4).reshape(5, 4, 3)
    png = exotic.get("/render?env_id=1")
    assert png.headers["content-type"] == "image/png"
    np.testing.assert_array_equal(Image.open(io.BytesIO(png.body)), frame + 1)
    raw = exotic.get("/render?format=rgb")
    assert (raw.headers["envloom-shape"], raw.body) == ("5,4,3", frame.tobytes())
    text = exotic.get("/render?columns=4", headers={"Accept": "text/plain"}).body.decode()
    assert text.startswith("\x1b[38;2;0;4;8m\x1b[48;2;48;52;56m▀")
    assert b"\x1b" not in exotic.get("/render?format=text&colours=none").body
    assert exotic.get("/render?env_id=2").refusal == (400, "bad_request")
    puppets.post("/reset")
    assert puppets.get("/render").refusal == (422, "no_picture")


def test_standing_options_and_a_swap(server):
    with server.make(Goal, 2, name="swapped", env_kwargs={"length": 1}) as batch:
        assert "reset" in batch.get("/observe").message
        assert batch.post("/reset", {"options": [{"goal": 1}, {"goal": 2}]}).json["obs"] == [
            [1],
            [2],
        ]
        assert (
            batch.put("/options", {"options": {"goal": "Infinity"}, "env_ids": [1]}).status == 204
        )
        step = batch.post("/step", {"actions": [0, 0]}).json
        assert (step["final_obs"], step["obs"]) == ([[1], [2]], [[1], ["Infinity"]])

        pids = batch.pids()
        assert server.ask("POST", "/v1/envs", {"id": "Taxi-v4", "name": "swapped"}).status == 409
        assert "the nearest are Taxi-v4" in batch.put("", {"id": "Taxi-v44"}).message
        assert batch.post("/step", {"actions": [0, 0], "seq": 2}).status == 200
        about = batch.put("", {"id": "Taxi-v4"}).json
        assert (about["name"], about["id"], about["seq"]) == ("swapped", "Taxi-v4", 0)
        assert all_end(pids, 0)
        assert batch.post("/reset").json["env_id"] == [0]
        pids = batch.pids()
        assert batch.close().status == 204
        assert all_end(pids, 0)
        assert "swapped" not in server.names()
        for reply in (batch.get(), batch.post("/reset"), batch.put("", {"id": "Taxi-v4"})):
            assert reply.refusal == (404, "no_such_batch")


def test_seq_runs_on_through_resets_and_a_repeat_moves_nothing(server):
    with server.make(Counter, env_kwargs={"length": 100}) as batch:

        def step(seq, **arguments):
            return batch.post("/step", {"actions": [0], "seq": seq}, **arguments)

        batch.post("/reset")
        first = step(1, binary=True)
        assert step(1, binary=True).body == first.body
        assert step(1).json["obs"] == [[1]]
        assert batch.post("/step", {"actions": [7], "seq": 2}).status == 400  # takes no number
        assert step(2).json["obs"] == [[2]]
        for wrong in (1, 4):
            assert step(wrong).refusal == (409, "wrong_seq")
            assert step(wrong).json["error"]["next_seq"] == 3
        batch.post("/reset")
        assert step(2).json["obs"] == [[2]]
        assert step(3).json["obs"] == [[1]]
        assert batch.post("/step", {"actions": [0]}).json["obs"] == [[2]]  # takes 4
        assert step(4).json["obs"] == [[2]]
        etags = {batch.post("/reset?seq=5").headers["etag"] for _ in range(2)}
        assert len(etags) == 1
        assert step(5).refusal == (409, "wrong_seq")
        assert step(6).json["obs"] == [[1]]


def test_a_client_times_out_and_sends_again_while_other_batches_go_on(server, puppets, exotic):
    puppets.post("/reset")
    body = {"actions": [1, 0], "seq": puppets.get().json["seq"] + 1}
    with pytest.raises(TimeoutError):
        puppets.post("/step", body, timeout=0.2)
    wait_for(puppets.gate.with_suffix(".reached").exists)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        again = pool.submit(puppets.post, "/step", body)
        assert exotic.post("/reset").status == 200
        assert puppets.name in server.names()
        assert not again.done()
        puppets.gate.touch()
        assert again.result().json["obs"] == [[1], [1]]
    assert puppets.post("/step", {"actions": [0, 0]}).json["obs"] == [[2], [2]]


@pytest.mark.parametrize(("action", "cause"), [(2, "the env broke"), (3, "exited with code 3")])
def test_a_fault_names_the_env_and_a_reset_mends_it(puppets, exotic, action, cause):
    puppets.post("/reset")
    body = {"actions": [0, action], "seq": puppets.get().json["seq"] + 1}
    reply = puppets.post("/step", body)
    assert reply.refusal == (422, "env_error")
    assert (reply.json["error"]["env_id"], cause in reply.message) == (1, True)
    assert puppets.post("/step", body).body == reply.body
    assert exotic.post("/reset").status == 200
    assert "since a fault" in puppets.post("/step", {"actions": [0, 0]}).message
    assert puppets.post("/reset").json["obs"] == [[0], [0]]


def test_a_batch_whose_own_process_dies_says_so_and_leaves_nothing(server, exotic):
    unsendable = functools.partial(Returns, spaces.Space(), obs=range(3), at=0)
    with server.make(unsendable) as batch:
        assert batch.about["observation_space"] == {"kind": "opaque", "name": "Space"}
        assert batch.post("/reset").refusal == (422, "not_plain")
        pids = batch.pids()
        os.kill(pids[0], signal.SIGKILL)
        assert batch.post("/reset").refusal == (410, "crashed")
        assert batch.get().json["crashed"]
        assert all_end(pids)
        assert exotic.post("/reset").status == 200


def test_an_env_that_dies_drawing_is_not_asked_again(server):
    with server.make(DiesDrawing) as batch:
        batch.post("/reset")
        assert batch.get("/render").refusal == (422, "env_error")
        batch.post("/reset")
        assert batch.get("/render").refusal == (422, "no_picture")
        assert batch.post("/step", {"actions": [0]}).json["obs"] == [[1]]
        assert batch.post("/step", {"actions": [1]}).refusal == (422, "not_plain")


def test_a_constructor_that_fails_takes_no_name(server):
    spec = {"id": "FrozenLake-v1", "name": "never", "env_kwargs": {"colour": 1}}
    reply = server.ask("POST", "/v1/envs", spec)
    assert reply.refusal == (422, "env_error")
    assert "colour" in reply.message
    assert "never" not in server.names()


def test_the_description_is_valid_and_true_of_every_route(server, exotic):
    document = server.ask("GET", "/openapi.json").json
    openapi_spec_validator.validate(document)

    def check(value, content):
        schema = content["application/json"]["schema"] | {"components": document["components"]}
        jsonschema.Draft202012Validator(schema).validate(value)

    bodies = {
        "reset": {"seed": [1, None], "options": {"a": 1}},
        "step": {"actions": ACTIONS, "fields": ["obs", "flags", "reward64", "next_level"]},
        "set_options": {"options": [{}, None]},
        "pin_levels": {"levels": [0, 0]},
        "snapshot": {"env_ids": []},
        "restore": {"snapshots": "AAAA", "reseed": 1},
        "make": {"id": "Taxi-v4", "name": exotic.name, "levels": {"stop": 3}},
        "swap": {"id": "a:b"},
    }
    exotic.post("/reset")
    seen = {}
    for path, item in document["paths"].items():
        methods = [method for method in item if method != "parameters"]
        url = path.replace("/v1/envs/{name}", exotic.path)
        assert server.ask("PATCH", url).headers["allow"] == ", ".join(methods).upper()
        for method in methods:
            operation = item[method]
            name, responses = operation["operationId"], operation["responses"]
            if name in bodies:
                check(bodies[name], operation["requestBody"]["content"])
            target = "/v1/envs/absent" if name == "close" else url
            reply = server.ask(method.upper(), target, bodies.get(name))
            seen[name] = reply.status
            content = responses.get(str(reply.status), responses["default"]).get("content", {})
            assert reply.status == 204 or reply.headers["content-type"] in content
            if "application/json" in content:
                check(reply.json, content)
    refused = {name: status for name, status in seen.items() if status >= 400}
    assert refused == {"make": 409, "swap": 403, "close": 404, "pin_levels": 400, "restore": 409}
    assert len(seen) == 16
    assert server.ask("GET", "/v2").refusal == (404, "no_such_route")
