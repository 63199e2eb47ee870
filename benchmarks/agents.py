"""PettingZoo's envs in envloom, beside SuperSuit, TorchRL, a plain loop and the limit."""

import contextlib
import functools
import itertools
import tracemalloc
import warnings

import numpy as np
import quiet
from gymnasium import spaces
from pettingzoo import ParallelEnv

import envloom
from envloom._cli.bench.loops import on_every_core
from envloom._cli.bench.timing import timed
from envloom._envs.several_agents import factory_of

# Each has its number of envs, the agents that act at once in one, and the sizes of its network.
WORKLOADS = {
    "mpe2.simple_spread_v4": (32, 3, 18, 5),
    "pettingzoo.classic.connect_four_v3": (64, 1, 84, 7),
}


def make_policy(name, library):
    """A function from observations and masks to legal actions. It takes NumPy or torch arrays."""
    num_envs, acting, inputs, outputs = WORKLOADS[name]
    noise = np.random.default_rng(0).gumbel(size=(251, num_envs * acting, outputs))
    if library == "none":
        draws = itertools.cycle(noise + 100)
        return lambda obs, mask=True: (next(draws) * np.asarray(mask)).argmax(1)
    import torch
    from torch.nn import Linear, Sequential, Tanh

    network = Sequential(Linear(inputs, 64), Tanh(), Linear(64, 64), Tanh(), Linear(64, outputs))
    draws = itertools.cycle(torch.from_numpy(noise).float() + 100)

    @torch.no_grad()
    def policy(obs, mask=True):
        scores = network(torch.as_tensor(obs).reshape(-1, inputs).float()) + next(draws)
        actions = (scores * torch.as_tensor(mask)).argmax(1)
        return actions if torch.is_tensor(obs) else actions.numpy()

    return policy


def is_turn_based(name):
    return WORKLOADS[name][1] == 1


@contextlib.contextmanager
def envloom_batch(name, library, **arguments):
    policy, array = make_policy(name, library), "numpy" if library == "none" else library
    with envloom.make_multi(name, WORKLOADS[name][0], seed=0, array=array, **arguments) as envs:
        [(group, step)] = envs.reset().items()

        def play(_):
            nonlocal step
            obs = step.running.obs
            inputs = (obs["observation"], obs["action_mask"]) if envs.turn_based else (obs,)
            step = envs.step({group: policy(*inputs)})[group]
            return step.reward, step.done

        yield timed(play, [None], envs.num_envs)


def built(name, share=slice(None)):
    seeds = range(WORKLOADS[name][0])[share]
    envs = [factory_of(name)() for _ in seeds]
    return envs, [env.reset(seed=seed) for env, seed in zip(envs, seeds, strict=True)]


def step_at_once(env, actions):
    obs = env.step(dict(zip(env.agents, actions, strict=True)))[0]
    return obs if env.agents else env.reset()[0]


def take_turn(env, action):
    env.step(action)
    while env.agents:
        obs, _, terminated, truncated, _ = env.last()
        if not (terminated or truncated):
            return obs
        env.step(None)
    env.reset()
    return env.last()[0]


@contextlib.contextmanager
def plain_loop(name, library):
    (envs, results), policy = built(name), make_policy(name, library)
    obs = [env.last()[0] for env in envs] if is_turn_based(name) else [x[0] for x in results]

    def play(_):
        if is_turn_based(name):
            actions = policy(*(np.array([x[key] for x in obs]) for key in obs[0]))
            obs[:] = map(take_turn, envs, actions.tolist())
        else:
            actions = policy(np.array([own for x in obs for own in x.values()]))
            obs[:] = map(step_at_once, envs, actions.reshape(len(envs), -1).tolist())

    yield timed(play, [None], len(envs))


@contextlib.contextmanager
def bare_loop(name, share):
    (envs, _), generator = built(name, share), np.random.default_rng(0)
    if is_turn_based(name):
        obs = [env.last()[0] for env in envs]

        def play(draws):
            legal = [(x["action_mask"] * y).argmax() for x, y in zip(obs, draws, strict=True)]
            obs[:] = map(take_turn, envs, legal)

        yield timed(play, list(generator.random((251, len(envs), 7)) + 1), len(envs))
    else:
        batches = generator.integers(5, size=(251, len(envs), 3)).tolist()
        yield timed(lambda actions: list(map(step_at_once, envs, actions)), batches, len(envs))


@contextlib.contextmanager
def supersuit_batch(name, library, processes):
    """Only for parallel envs. Its vector env for turns fails on a Dict observation."""
    import supersuit

    count, policy, env = WORKLOADS[name][0], make_policy(name, library), factory_of(name)()
    one = supersuit.pettingzoo_env_to_vec_env_v1(env)
    envs = supersuit.concat_vec_envs_v1(one, count, processes)
    obs, _ = envs.reset(seed=0)

    def play(_):
        nonlocal obs
        obs = envs.step(policy(obs))[0]

    yield timed(play, [None], count)
    envs.close()


@contextlib.contextmanager
def torchrl_batch(name, library):
    import torch
    from torchrl.envs import PettingZooWrapper, SerialEnv
    from torchrl.envs.utils import MarlGroupMapType

    def factory():
        env, whole = factory_of(name)(), MarlGroupMapType.ALL_IN_ONE_GROUP
        return PettingZooWrapper(env, group_map=whole, use_mask=is_turn_based(name))

    count, policy = WORKLOADS[name][0], make_policy(name, library)
    with contextlib.closing(SerialEnv(count, factory)) as envs:
        state = envs.reset()

        def play(_):
            nonlocal state
            agents = state["agents"]
            if is_turn_based(name):
                acts = agents["mask"]
                inputs = agents["observation", "observation"][acts], agents["action_mask"][acts]
                agents["action"] = torch.as_tensor(policy(*inputs))[:, None].expand(-1, 2)
            else:
                agents["action"] = torch.as_tensor(policy(agents["observation"])).view(count, -1)
            state = envs.step_and_maybe_reset(state)[1]

        yield timed(play, [None], count)


def measure(name, options):
    library = options.policy
    peers = {"plain loop": plain_loop(name, library), "TorchRL": torchrl_batch(name, library)}
    if not is_turn_based(name):
        peers["SuperSuit"] = supersuit_batch(name, library, 0)
        peers["SuperSuit, 2 processes"] = supersuit_batch(name, library, 2)
    ours = {
        "limit": on_every_core(functools.partial(bare_loop, name), WORKLOADS[name][0]),
        "envloom": envloom_batch(name, library),
        "envloom, `state=False`": envloom_batch(name, library, state=False),
    }
    return quiet.column(peers | ours, options, "limit", list(peers))


class Crowd(ParallelEnv):
    """An env whose step costs next to nothing, so that the measured time is the batch's own."""

    def __init__(self, alive, possible):
        self.possible_agents = [f"agent_{i}" for i in range(possible)]
        self.agents = self.possible_agents[:alive]
        values = np.zeros(16, np.float32), 1.0, False, False, {}
        self.result = tuple(dict.fromkeys(self.agents, value) for value in values)
        self.spaces = spaces.Box(-1, 1, (16,)), spaces.Discrete(5)

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def reset(self, seed=None, options=None):
        return self.result[0], self.result[4]

    def step(self, actions):
        return self.result


@contextlib.contextmanager
def crowd(alive, possible, sizes):
    """Also notes the bytes that each kept step holds for one env."""
    with envloom.make_multi(lambda: Crowd(alive, possible), 16, backend="serial") as envs:
        actions = {"agent": np.zeros(len(envs.reset()["agent"]), np.int64)}

        def play(_):
            step = envs.step(actions)["agent"]
            return (step, step.running.obs, step.reward, step.done)[0]

        tracemalloc.start()
        kept = [play(None) for _ in range(20)]
        sizes[alive, possible] = tracemalloc.get_traced_memory()[0] / len(kept) / envs.num_envs
        tracemalloc.stop()
        yield timed(play, [None], envs.num_envs)


def crowds(options):
    sizes, counts = {}, [(10, 10), (10, 100), (100, 100)]
    results, _ = quiet.compare({pair: crowd(*pair, sizes) for pair in counts}, options)
    for pair in counts:
        cells = {"µs for an env's step": f"{1e6 / results.rate(pair):.0f}"}
        yield (
            "{} of {} agents alive".format(*pair),
            cells | {"KiB kept": f"{sizes[pair] / 1024:.1f}"},
        )


if __name__ == "__main__":
    parser = quiet.arguments(__doc__)
    parser.add_argument("--only", default="", help='a part of a workload\'s name, or "crowds"')
    parser.add_argument("--policy", default="torch", choices=["torch", "none"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if chosen := [name for name in WORKLOADS if options.only in name]:
        columns = {name: measure(name, options) for name in chosen}
        rows = dict.fromkeys(columns[chosen[0]], "")
        quiet.print_table({name: rows | column for name, column in columns.items()})
    if options.only in "crowds":
        quiet.print_rows(crowds(options))
