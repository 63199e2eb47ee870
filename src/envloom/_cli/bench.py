"""``envloom bench``."""

from __future__ import annotations

import functools
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from envloom._cli import common
from envloom._machine import usable_cores
from envloom._make import make_vec
from envloom._sources.catalogue import resolve
from envloom._sources.recipe import GymEnv, Recipe


def bench(
    env_id: common.EnvId,
    num_envs: common.NumEnvs = 16,
    rounds: Annotated[int, typer.Option(min=1, help="Windows for each contender.")] = 5,
    seconds: Annotated[float, typer.Option(min=0.01, help="The length of a window.")] = 0.4,
    env_kwargs: common.EnvKwargs = "{}",
    as_json: common.AsJson = False,
) -> None:
    """Time an env on each back end, beside Gymnasium's classes and the machine's limit.

    The limit is one process per core, each stepping its share of the envs in a bare loop.
    """
    from envloom._bench import contenders
    from envloom._bench.race import race

    kwargs = common.parse_kwargs(env_kwargs)
    with common.chatter_to_stderr(), common.progress_bar() as bar:
        task = bar.add_task(env_id, total=rounds)
        with make_vec(env_id, env_kwargs=kwargs) as envs:  # so that a broken env says why
            envs.reset()
            envs.step(envs.sample_actions())
        with make_vec(env_id, num_envs, env_kwargs=kwargs) as envs:
            has_kernel = envs.describe()["backend"] == "compiled"
        recipe = resolve(env_id, kwargs)
        workload = contenders.Workload(functools.partial(_build, recipe), num_envs)
        compiled = contenders.envloom_batch(env_id, num_envs, env_kwargs=kwargs)
        field = {
            **({"envloom compiled": compiled} if has_kernel else {}),
            "envloom process": contenders.envloom_batch(
                workload.factory, num_envs, backend="process"
            ),
            "envloom serial": contenders.envloom_batch(
                workload.factory, num_envs, backend="serial"
            ),
            "Gymnasium sync": contenders.gymnasium_batch(workload, asynchronous=False),
            "Gymnasium async": contenders.gymnasium_batch(workload, asynchronous=True),
            "limit": contenders.limit(workload),
        }
        results = race(field, rounds, seconds, lambda: bar.advance(task))
    rates = {name: results.rate(name) for name in results.rates}
    shares = {name: results.ratio(name, "limit") for name in rates if "limit" in rates}
    if as_json:
        setup = {"env": env_id, "num_envs": num_envs, "cores": usable_cores()}
        figures = {"steps_per_second": rates, "of_limit": shares, "failed": results.failures}
        common.print_json(setup | figures)
        return
    print(f"{env_id} x {num_envs} on {usable_cores()} cores, median of {rounds} windows")
    table = Table("", box=box.SIMPLE_HEAD)
    table.add_column("env steps per second", justify="right")
    table.add_column("of the limit", justify="right")
    for name, rate in rates.items():
        table.add_row(name, f"{rate:,.0f}", f"{shares[name]:.2f}" if shares else "")
    Console().print(table)
    for name, reason in results.failures.items():
        print(f"{name} cannot run this env: {reason}")


def _build(recipe: Recipe) -> GymEnv:
    recipe.load()
    return recipe.build()
