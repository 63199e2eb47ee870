"""``envloom bench``: compares the speed of the back ends and of Gymnasium on one env."""

from __future__ import annotations

import functools
from typing import Annotated, cast, get_args

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from envloom._batch.make import make_vec
from envloom._cli import common
from envloom._cli.bench.policies import Library
from envloom._envs.recipe import GymEnv, Recipe
from envloom._render.window import recipe_for
from envloom._util.arguments import one_of
from envloom._util.machine import WINDOWS, installed, usable_cores


def bench(
    env_id: common.EnvId,
    num_envs: common.NumEnvs = 16,
    rounds: Annotated[int, typer.Option(min=1, help="How many times each loop is timed.")] = 5,
    seconds: Annotated[float, typer.Option(min=0.01, help="How long each timing lasts.")] = 0.4,
    env_kwargs: common.EnvKwargs = "{}",
    as_json: common.AsJson = False,
    backend: common.Backend = None,
    workers: common.Workers = None,
    network: Annotated[
        str | None,
        typer.Option(
            metavar="torch|jax|numpy|none",
            help="The policy's library, or none for random actions. The default is torch if it is "
            "installed, and otherwise numpy.",
        ),
    ] = None,
) -> None:
    """Time an env on envloom's back ends and in Gymnasium.

    The actions come from a network with two hidden layers of 64. The row "limit" is the most that
    Python envs can do here: one process per core, which steps its share of them with no policy.
    """
    from envloom._cli.bench import loops, timing

    kwargs = common.parse_kwargs(env_kwargs)
    network = network or ("torch" if installed("torch") else "numpy")
    one_of(network, "--network", (*get_args(Library), "none"))
    policy = None if network == "none" else cast(Library, network)
    with common.stdout_to_stderr(), common.progress_bar() as bar:
        task = bar.add_task(env_id, total=rounds)
        with make_vec(env_id, env_kwargs=kwargs) as envs:  # a broken env raises a clear error
            envs.reset()
            envs.step(envs.sample_actions())
        usual = ["serial"] if WINDOWS else ["process", "serial"]
        backends = usual if backend is None else [backend]
        if backend is None:
            with make_vec(env_id, num_envs, env_kwargs=kwargs) as envs:
                backends[:0] = ["compiled"] if envs.describe()["backend"] == "compiled" else []
        factory = functools.partial(_build, recipe_for(env_id, kwargs))
        workload = loops.Workload(factory, num_envs, policy)
        ours = functools.partial(loops.envloom_batch, env_id, num_envs, policy=policy)
        compared = {
            **{
                f"envloom {name}": ours(env_kwargs=kwargs, backend=name, workers=workers)
                for name in backends
            },
            "Gymnasium sync": loops.gymnasium_batch(workload, asynchronous=False),
            "Gymnasium async": loops.gymnasium_batch(workload, asynchronous=True),
            "limit": loops.upper_limit(workload),
        }
        results = timing.compare(compared, rounds, seconds, lambda: bar.advance(task))
    rates = {name: results.rate(name) for name in results.rates}
    ratios = {
        other: {name: results.ratio(name, other) for name in rates if other in rates}
        for other in ("Gymnasium sync", "limit")
    }
    if as_json:
        setup = {"env": env_id, "num_envs": num_envs, "cores": usable_cores(), "network": network}
        figures = {"of_gymnasium_sync": ratios["Gymnasium sync"], "of_limit": ratios["limit"]}
        common.print_json(
            {**setup, "steps_per_second": rates, **figures, "failed": results.failures}
        )
        return
    actions = "random actions" if policy is None else f"a {policy} policy"
    print(f"{env_id} x {num_envs}, {actions}, {usable_cores()} cores, median of {rounds} windows")
    table = Table("", box=box.SIMPLE_HEAD)
    for heading in ("env steps per second", "times Gymnasium sync", "of the limit"):
        table.add_column(heading, justify="right")
    for name, rate in rates.items():
        table.add_row(
            name, f"{rate:,.0f}", *(f"{r[name]:.2f}" if r else "" for r in ratios.values())
        )
    Console().print(table)
    for name, reason in results.failures.items():
        print(f"{name} cannot run this env: {reason}")


def _build(recipe: Recipe) -> GymEnv:
    recipe.load()
    return recipe.build()
