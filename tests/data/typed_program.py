"""A user's program, which mypy checks in `make lint`. It is never run.

A line that ends in an ignore comment must be an error, or mypy reports the comment as unused.
"""

from typing import Any, Literal, assert_type

import jax
import torch
from numpy.typing import NDArray

import envloom


def each_library() -> None:
    assert_type(envloom.make_vec("a").reset().obs, NDArray[Any])
    assert_type(envloom.make_vec("a", array="numpy").observe().reward, NDArray[Any])
    assert_type(envloom.make_vec("a", 2, array="jax").recv().done, jax.Array)
    with envloom.make_vec("a", 2, array="torch", device="cpu") as envs:
        step = envs.step([0, 1])
    assert_type(step.obs, torch.Tensor)
    assert_type(step.running[:1].to("cpu").replace(reward=0).final_obs, torch.Tensor)
    assert_type(envloom.Step.concat([step, step]).reward, torch.Tensor)
    step.obs.astype(float)  # type: ignore[attr-defined]
    envloom.make_vec("a", array="cupy")  # type: ignore[type-var]


def other_makers() -> None:
    assert_type(envloom.make("a").reset().obs, NDArray[Any])
    assert_type(envloom.make("a", array="torch").step(0).obs, torch.Tensor)
    _: float = envloom.make("a", array="torch").step(0).reward
    assert_type(envloom.connect("url", "name").reset().obs, NDArray[Any])
    envs = envloom.connect("url", "name", array="torch")
    data = envloom.rollout(envs, lambda step: step.obs.argmax(dim=1), 8)
    assert_type(data.obs, torch.Tensor)
    assert_type(data.mask, torch.Tensor)
    assert_type(data.reward, torch.Tensor)
    assert_type(data.last.obs, torch.Tensor)


def plain_annotations(name: Literal["numpy", "torch"], argument: Any) -> None:
    def policy(step: envloom.Step) -> Any:
        return step.obs.anything, step.reward.anything

    envs: envloom.VecEnv = envloom.make_vec("a", array="torch")
    data: envloom.Rollout = envloom.rollout(envloom.make_vec("a", array="jax"), policy, 8)
    env: envloom.Env = envloom.make("a")
    print(envs.reset().obs.items(), data.obs.items(), env.reset().obs.items())
    envloom.evaluate(envloom.make_vec("a", transform=split), policy)
    envloom.adapters.to_gymnasium(envloom.make_vec("a", array="torch"))
    print(envloom.make_vec("a", array=name).reset().obs.anything)
    print(envloom.make_vec("a", array=argument).reset().obs.anything)


def exact_annotations(step: envloom.Step[Literal["torch"]]) -> None:
    assert_type(step.obs, torch.Tensor)
    exact_annotations(envloom.make_vec("a", array="torch").reset())
    exact_annotations(envloom.make_vec("a", array="jax").reset())  # type: ignore[arg-type]


def split(obs: Any) -> dict[str, torch.Tensor]:
    return {"left": obs[:, :2], "right": obs[:, 2:]}


def dicts_and_transforms() -> None:
    print(envloom.make_vec("a").reset().obs["image"].shape)
    loose: envloom.VecEnv = envloom.make_vec("a", array="torch")
    print(loose.reset().obs["image"].shape)
    print(envloom.make_vec("a", array="jax").reset().obs["image"].shape)
    step = envloom.make_vec("a", array="torch", transform=split).reset()
    assert_type(step.obs, dict[str, torch.Tensor])
    assert_type(step.reward, torch.Tensor)
    print(envloom.make_vec("a", transform=lambda obs: obs / 255).reset().obs.anything)
    envs: envloom.VecEnv[Literal["torch"], dict[str, torch.Tensor]]
    envs = envloom.make_vec("a", array="torch")
    assert_type(envs.reset().obs["image"], torch.Tensor)
