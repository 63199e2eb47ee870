"""Plans by the cross-entropy method, with snapshots of the env itself as the model. No torch."""

import argparse

import numpy as np

import envloom

CANDIDATES, ELITES, ROUNDS, HORIZON = 64, 8, 3, 25


def returns_of(model, snapshot, plans):
    """Plays each plan from the snapshot. `plans` is [HORIZON, CANDIDATES, actions]."""
    model.restore(snapshot)
    total, alive = np.zeros(CANDIDATES), np.ones(CANDIDATES, bool)
    for actions in plans:
        step = model.step(actions)
        total += step.reward * alive  # after its end, an env plays a new episode
        alive &= ~step.done
    return total


def improve(model, snapshot, mean, generator):
    """Returns a better plan than `mean`, which is [HORIZON, 1, actions]."""
    space = model.single_action_space
    deviation = (space.high - space.low) / 2
    for _ in range(ROUNDS):
        noise = generator.standard_normal((HORIZON, CANDIDATES, *space.shape))
        plans = (mean + deviation * noise).clip(space.low, space.high).astype(space.dtype)
        elites = plans[:, returns_of(model, snapshot, plans).argsort()[-ELITES:]]
        mean, deviation = elites.mean(1, keepdims=True), elites.std(1, keepdims=True)
    return mean


def play(env, model, seed, generator):
    """Plays one episode, with a new plan before each step, and returns its return."""
    step = env.reset([seed])
    plan = np.zeros((HORIZON, 1, *env.single_action_space.shape))
    while not step.done[0]:
        [snapshot] = env.snapshot()
        plan = improve(model, snapshot, plan, generator)
        step = env.step(plan[0])
        plan = np.concatenate([plan[1:], np.zeros_like(plan[:1])])
    return step.episode_return[0]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="Pendulum-v1", help="one with a Box of actions")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--episodes", type=int, default=10)
    args = parser.parse_args(argv)
    generator, returns = np.random.default_rng(args.seed), []

    with envloom.make_vec(args.env, 1) as env, envloom.make_vec(args.env, CANDIDATES) as model:
        for episode in range(args.episodes):
            returns.append(play(env, model, 1000 * args.seed + episode, generator))
            print(f"episode {episode} return {returns[-1]:.1f}")
    print(f"mean return {np.mean(returns):.1f}")
    return returns


if __name__ == "__main__":
    main()
