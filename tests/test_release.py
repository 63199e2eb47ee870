"""What the first release stored still opens, and what it offered is still there."""

import copy
import functools
import json
import pickle
import platform
import sys

import interface
import numpy as np
import pytest
import release_cases as cases
from release_cases import CASES, FOLDER, FUTURE, contents, digest

import envloom

EXPECTED = json.loads((FOLDER / "expected.json").read_text())
RELEASED = json.loads((FOLDER / "interface.json").read_text())
arithmetic = functools.cache(cases.arithmetic)


def future(envs):
    return [envs.observe(), *cases.play(envs, FUTURE)]


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_has_its_future(name):
    case = CASES[name]
    if name == "procgen" and (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the stored frames are those of the x86-64 Linux engine")
    if case.bare and arithmetic(case.bare) != EXPECTED["arithmetic"][case.bare]:
        pytest.skip(f"the bare {case.bare} rounds otherwise here, so no replay can be exact")
    with case.build() as loaded, case.build(seed=7) as lived, case.build() as again:
        loaded.load(FOLDER / f"{name}.safetensors")
        assert loaded.seeds == lived.seeds
        again.load_state_dict(loaded.state_dict())
        steps = future(loaded)
        assert contents(steps) == contents(future(cases.live(lived)))
        assert digest(steps) == digest(future(again)) == EXPECTED["futures"][name]


@pytest.mark.parametrize(("name", "backend"), [("own_kernel", "serial"), ("arguments", "process")])
def test_a_checkpoint_loads_on_another_back_end(name, backend):
    with CASES[name].build(backend=backend) as envs:
        envs.load(FOLDER / f"{name}.safetensors")
        assert digest(future(envs)) == EXPECTED["futures"][name]


def test_a_checkpoint_still_tells_other_arguments_apart():
    with (
        CASES["arguments"].build(env_kwargs=cases.UNPLAIN | {"pace": cases.Pace.SLOW}) as envs,
        pytest.raises(envloom.CheckpointError, match="pace"),
    ):
        envs.load(FOLDER / "arguments.safetensors")


def test_a_state_dict_has_its_future():
    with CASES["plain"].build(backend="serial") as envs:
        envs.load_state_dict(unpickled("state_dict"))
        assert digest(future(envs)) == EXPECTED["futures"]["plain"]


def test_splits_have_their_future():
    with cases.make_splits() as loaded, cases.make_splits(seed=7) as lived:
        loaded.load(FOLDER / "splits.safetensors")
        steps = cases.future_of_splits(loaded)
        assert contents(steps) == contents(cases.future_of_splits(cases.live_splits(lived)))
        assert digest(steps) == EXPECTED["futures"]["splits"]


@pytest.fixture(scope="module")
def fresh():
    return cases.made_objects()


@pytest.mark.parametrize("name", EXPECTED["pickles"])
def test_a_pickle_holds_its_values(name, fresh):
    assert contents(unpickled(name)) == EXPECTED["pickles"][name] == contents(fresh[name])
    assert contents(pickle.loads(pickle.dumps(unpickled(name)))) == EXPECTED["pickles"][name]
    assert repr(unpickled(name)) == repr(fresh[name])


@pytest.mark.parametrize("name", [name for name in EXPECTED["pickles"] if "step" in name])
def test_a_pickled_step_works_with_new_ones(name, fresh):
    def uses(step):
        return [step.running, step[0], step.to("cpu"), envloom.Step.concat([step, fresh[name]])]

    assert contents(uses(unpickled(name))) == contents(uses(fresh[name]))


@pytest.mark.parametrize("name", [name for name in EXPECTED["pickles"] if "rollout" in name])
def test_a_pickled_rollout_gives_some_frames(name, fresh):
    index = np.array([3, 0, 2]), np.array([1, 2, 0])
    for method in ("obs_at", "final_obs_at"):
        old, new = (getattr(data, method)(index) for data in (unpickled(name), fresh[name]))
        assert contents(old) == contents(new)


def test_the_python_names_are_there():
    # For a batch from make_vec, None means False: test_torchrl.py compares the default with GymEnv.
    same_meaning = "to_torchrl parameters categorical_action_encoding default was 'False'"
    assert interface.breaks(RELEASED["python"], interface.python_names()) == [
        f"envloom.adapters.{same_meaning}, and is 'None'"
    ]


def test_the_commands_are_there():
    assert interface.breaks(RELEASED["commands"], interface.commands()) == []


def test_the_routes_are_there(server):
    present = interface.routes(server.ask("GET", "/openapi.json").json)
    assert interface.breaks(RELEASED["routes"], present) == []
    assert server.ask("GET", "/").status == 200
    for method, path in (route.split() for route in RELEASED["routes"] if " /" in route):
        reply = server.ask(method, path.replace("{name}", "absent"))
        assert reply.status < 400 or reply.refusal[1] not in ("no_such_route", "wrong_method")


@pytest.mark.parametrize(
    ("edit", "found"),
    [
        (lambda parameters: parameters.update(new={"required": False}), None),
        (lambda parameters: parameters.update(new={"required": True}), "new is new, and required"),
        (lambda parameters: parameters.pop("seed"), "seed is gone"),
        (lambda parameters: parameters["autoreset"].update(default="False"), "default was 'True'"),
        (lambda parameters: parameters["num_envs"].update(position=2), "position was 1"),
    ],
)
def test_only_an_optional_addition_is_no_break(edit, found):
    present = copy.deepcopy(RELEASED["python"]) | {"envloom.added": {}}
    edit(present["envloom.make_vec"]["parameters"])
    broken = interface.breaks(RELEASED["python"], present)
    assert [found in line for line in broken] == ([True] if found else [])


def test_as_dict_has_the_keys_of_the_first_release():
    both = "action reward terminated truncated done final_obs final_info obs info first level fault"
    both = {*both.split(), "episode_return", "episode_length", "episode_over"}
    with envloom.make_vec("CartPole-v1", backend="serial") as envs:
        assert envs.reset().as_dict().keys() == both | {"env_id", "prev_obs"}
        data = envloom.rollout(envs, lambda step: [0], 2)
    assert data.as_dict().keys() == both | {"mask", "extras"}
