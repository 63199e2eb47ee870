"""Served envs with several agents: plain JSON and safetensors, `connect`, and bad requests."""

import base64
import contextlib
import functools
import json

import jsonschema
import numpy as np
import pytest
import safetensors.numpy
from oracle import same
from serving import TENSORS

import envloom

pytest.importorskip("pettingzoo")
from agents import EXAMPLES, Colony, play
from serving_agents import Awkward, made_up

from envloom._envs.several_agents import factory_of

pytestmark = pytest.mark.xdist_group("serve")

AS_TENSORS = {"Content-Type": TENSORS}
TICTACTOE = "pettingzoo.classic.tictactoe_v3"
RIVALS = {"x": ["player_1"], "o": ["player_2"]}
FIELDS = [
    *("env_id", "agent_id", "agent", "prev_obs", "action", "reward", "terminated", "truncated"),
    *("first", "acted", "env_done", "episode_return", "obs", "info", "action_mask", "state"),
    *("final_obs", "final_info", "final_state"),
]


@pytest.fixture(scope="module")
def colony(server):
    with server.make(Colony, 2, seed=0) as batch:
        yield batch


def as_json(value):
    if isinstance(value, dict):
        return {key: as_json(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [as_json(part) for part in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def expected_json(step):
    def fields(rows):
        done = rows[rows.done]
        return {x: as_json(getattr(done if "final_" in x else rows, x)) for x in FIELDS}

    return fields(step) | {"running": fields(step.running)}


def dotted(name, value):
    if not isinstance(value, dict):
        return {name: value}
    return {k: x for key, part in value.items() for k, x in dotted(f"{name}.{key}", part).items()}


def same_steps(actual, expected):
    assert list(actual) == list(expected)
    for group, step in expected.items():
        for ours, theirs in (actual[group], step), (actual[group].running, step.running):
            same(ours.as_dict(), theirs.as_dict())


@pytest.mark.parametrize(
    ("env", "members"),
    [(Colony, {}), (TICTACTOE, {"groups": RIVALS, "autoreset": False}), (made_up, {})],
)
def test_plain_json_and_safetensors_give_what_a_local_batch_gives(server, env, members):
    document = server.ask("GET", "/openapi.json").json

    def check(value, name):
        schema = {"$ref": f"#/components/schemas/{name}", "components": document["components"]}
        jsonschema.Draft202012Validator(schema).validate(value)

    query = "?fields=" + ",".join([*FIELDS, *(f"running.{name}" for name in FIELDS)])
    local = envloom.make_multi(env, 2, seed=1, backend="serial", **members)
    with local, server.make(env, 2, seed=1, **members) as batch:
        steps, reply, returns, episodes = local.reset(), batch.post("/reset" + query), [], 0
        for turn in range(14):
            expected = {group: expected_json(step) for group, step in steps.items()}
            assert reply.json == {"groups": expected}
            if not any(len(step.running) for step in steps.values()):
                steps, reply = local.reset(), batch.post("/reset" + query)
            binary = batch.get("/observe" + query, binary=True)
            found = {name: x.tolist() for name, x in binary.tensors.items()}
            found |= {name: json.loads(x) for name, x in binary.header["__metadata__"].items()}
            assert all(tensor.size for tensor in binary.tensors.values())
            latest = {group: expected_json(step) for group, step in local.observe().items()}
            for name, value in dotted("groups", latest).items():
                left_out = not value or (name.endswith("info") and not any(value))
                assert name not in found if left_out else found.pop(name) == value, name
            assert not found
            sample = batch.get("/sample", binary=turn % 2)
            kind = {"Content-Type": sample.headers["content-type"]}
            steps = local.step(local.sample_actions())
            reply = batch.post("/step" + query, sample.body, headers=kind)
            returns += [x for s in steps.values() for x in s.episode_return[s.done].tolist()]
            episodes += len({i for s in steps.values() for i in s.env_id[s.env_done].tolist()})
        about = batch.get().json
        assert (about["returns"], about["episodes"]) == (returns, episodes)
        assert episodes >= 2 or env is made_up  # whose episodes never end
        assert about["groups"] == local.groups
        assert about["action_space"]["keys"] == list(local.groups)
        assert about["settings"]["turn_based"] == local.turn_based
        check(about, "Batch")
        check(batch.get("/status").json, "Status")
        check(reply.json, "Step")


@pytest.mark.parametrize(
    ("env", "members", "steps"),
    [
        ("mpe2.simple_tag_v4", {"env_kwargs": {"max_cycles": 4, "continuous_actions": True}}, 9),
        (TICTACTOE, {"autoreset": False}, 10),
    ],
)
def test_connect_plays_as_bare_envs_do(server, env, members, steps):
    with server.make_vec(env, 2, **members) as envs:
        assert isinstance(envs, envloom.MultiEnv)
        bare = functools.partial(factory_of(env), **members.get("env_kwargs", {}))
        assert play(envs, bare, steps) >= 2
        with envloom.make_multi(env, 2, backend="serial", **members) as local:
            for name in ("groups", "single_observation_space", "state_space", "turn_based"):
                assert getattr(envs, name) == getattr(local, name)
            same_steps(envs.reset(seed=0), local.reset(seed=0))
            same(envs.render([1]), local.render([1]))


@pytest.mark.parametrize(
    ("env", "members"), [(Colony, {"autoreset": False}), (made_up, {}), (Awkward, {})]
)
def test_a_new_client_at_every_call_goes_on_exactly(server, env, members):
    local = envloom.make_multi(env, 3, seed=2, backend="serial", **members)
    with local, server.make(env, 3, seed=2, **members) as batch:

        def both(method, *arguments, **keywords):
            with batch.connect() as envs:
                assert envs.groups == local.groups
                with contextlib.suppress(envloom.UsageError):
                    latest = local.observe()
                    same_steps(envs.observe(), latest)
                steps = getattr(local, method)(*arguments, **keywords)
                same_steps(getattr(envs, method)(*arguments, **keywords), steps)

        both("reset", env_ids=[2, 0])
        both("step", local.sample_actions())
        both("reset", env_ids=[1])
        for _ in range(10):
            actions = local.sample_actions()
            both("step", actions) if actions else both("reset")


def test_what_is_built_on_a_batch_gives_what_it_gives_locally(colony):
    def policy(step):
        return (step.obs[:, -1] > 0).astype(np.int64)

    normalize = {"ant": envloom.Normalize()}
    local = envloom.make_multi(Colony, 2, backend="serial", normalize=normalize)
    colony.put("", colony.server.spec(Colony, 2))
    with local, colony.connect(normalize=normalize) as envs:
        same_steps(envs.reset(seed=4, options={"t": 1}), local.reset(seed=4, options={"t": 1}))
        ours, theirs = (envloom.rollout(batch, policy, 9) for batch in (envs, local))
        same(*({name: x.as_dict() for name, x in data.items()} for data in (ours, theirs)))
        same(envs.normalizer["ant"].obs_mean, local.normalizer["ant"].obs_mean)
        same_steps(*(batch.restore(batch.snapshot([1])[0]) for batch in (envs, local)))
        for batch in envs, local:
            ants = batch.observe()["ant"].running
            for i in 1, 0:
                batch.send({"queen": [i], "ant": [2 + i] * int((ants.env_id == i).sum())}, [i])
        same_steps(envs.recv(), local.recv())
        ours, theirs = (envloom.evaluate(batch, policy, episodes=3) for batch in (envs, local))
        same(*({name: x.returns for name, x in scores.items()} for scores in (ours, theirs)))
        envs.reset(options={})
        colony.post("/reset")
        with pytest.raises(envloom.UsageError, match="another client"):
            envs.observe()


def test_wrong_actions_move_nothing_and_a_repeat_gets_its_old_reply(colony):
    def packed(*parts):
        texts = [base64.b64encode(np.array(part, np.int64).tobytes()).decode() for part in parts]
        return [{"$tuple": [{"$bytes": text}, {"$tuple": []}]} for text in texts]

    first = colony.post("/reset").json["groups"]["ant"]
    assert first["running"]["agent"] == ["ant_0", "ant_0"]
    assert "state" not in first
    before, good = colony.get(), {"queen": [0, 1], "ant": [3, 2]}
    wrong = {
        "an object with the groups": ("", [0, 1]),
        "no group 'bee'": ("", good | {"bee": [0]}),
        "no actions for the group 'ant'": ("", good | {"ant": []}),
        "each of the 2 agents": ("", good | {"ant": [1, 1, 1]}),
        "must lie in": ("", good | {"queen": [0, 2]}),
        "Some of env_id": ("?fields=running.running", good),
        "not those of the agents": ("?packets=true&tagged=true", packed([0, 0], [0])),
        "packed actions": ("?packets=true", [[1], None]),
        "group 'queen'": ("?packets=true&tagged=true", packed([0, 0], [3, 3])),
    }
    for message, (query, actions) in wrong.items():
        reply = colony.post("/step" + query, {"actions": actions})
        assert reply.refusal == (400, "bad_request")
        assert message in reply.message
    body = safetensors.numpy.save({"actions": np.zeros(2, int)})
    assert "actions.queen" in colony.post("/step", body, headers=AS_TENSORS).message
    assert colony.get().headers["etag"] == before.headers["etag"]

    step = {"actions": good, "env_ids": [1, 1, 0], "seq": before.json["seq"] + 1}
    reply = colony.post("/step", step)
    ants = reply.json["groups"]["ant"]
    assert (ants["env_id"], ants["reward"]) == ([1, 0], [3, 2])
    assert ants["running"]["env_id"] == [1, 1, 0, 0]
    colony.post("/reset")
    assert colony.post("/step?fields=reward", step).json["groups"]["ant"] == {"reward": [3, 2]}
    assert colony.post("/step", {"actions": good}).status == 200


def test_a_state_that_fails_costs_only_that_field(server):
    with server.make(Awkward) as batch:
        assert batch.about["groups"] == {"bee": [["bee", 0], ["bee", 1]]}
        state = batch.post("/reset?fields=state", binary=True).tensors
        assert state["groups.bee.state.sizes.0"].tolist() == [[0, 0]] * 2
        actions = {"bee": {"light": [True, False], "say": ["bad", "ok"]}}
        reply = batch.post("/step?fields=obs,state", {"actions": actions})
        assert (reply.refusal, "no state now" in reply.message) == ((422, "no_field"), True)
        assert batch.get("/observe").json["groups"]["bee"]["obs"]["heard"] == ["bad", "ok"]
        with batch.connect() as envs:
            with pytest.raises(envloom.EnvError, match="no state now"):
                envs.observe()["bee"].state  # noqa: B018
            assert envs.step(envs.sample_actions())["bee"].episode_length.tolist() == [2, 2]


def test_a_client_names_only_known_envs_and_fitting_members(server):
    unlisted = EXAMPLES + "parallel_v0"  # make_multi would import it
    refused = [
        (400, "--import or --env", {"id": unlisted}),
        (400, "--import or --env", {"id": unlisted, "groups": RIVALS}),
        (400, "has one agent", {"id": "CartPole-v1", "num_envs": 2, "state": False}),
        (400, "leaves out 'player_2'", {"id": TICTACTOE, "groups": {"x": ["player_1"]}}),
        (400, "dotted", {"id": TICTACTOE, "groups": {"x": ["player_1"], "x.y": ["player_2"]}}),
        (403, "--trust groups", {"id": TICTACTOE, "groups": {"x": ["a/b"]}}),
        (403, "window", {"id": TICTACTOE, "env_kwargs": {"render_mode": "human"}}),
    ]
    for status, message, spec in refused:
        reply = server.ask("POST", "/v1/envs", spec)
        assert (reply.status, message in reply.message) == (status, True), reply.message
    with server.make("Taxi-v4") as batch:
        for query in ("fields=running.obs", "fields=state", "packets=true"):
            assert batch.post(f"/reset?{query}").refusal == (400, "bad_request")
        assert batch.get("/status").json["started"] == []
        step = batch.post("/reset?fields=info,action_mask").json
        assert step["action_mask"] == [step["info"][0]["action_mask"]]
