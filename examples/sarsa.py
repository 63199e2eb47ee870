"""Tabular SARSA on the slippery FrozenLake, with a single `Env` and no torch."""

import argparse

import numpy as np

import envloom

ENV = "FrozenLake-v1"
DISCOUNT, LEARNING_RATE, EXPLORATION = 0.99, 0.2, 0.2
REPORT_EVERY = 100  # episodes


def play(env, table, generator, pace):
    """Learns from one episode, and returns its last step. `pace` falls from 1 to 0 over the run."""

    def choose(state):
        if generator.random() < EXPLORATION * pace:
            return generator.integers(env.action_size)
        return table[state].argmax()

    step = env.reset()
    action = choose(step.obs)
    while not step.done:
        step = env.step(action)
        following = choose(step.obs)
        # A hole or the goal has no future. An episode that only ran out of time has one.
        future = 0 if step.terminated else table[step.obs, following]
        error = step.reward + DISCOUNT * future - table[step.prev_obs, action]
        table[step.prev_obs, action] += LEARNING_RATE * pace * error
        action = following
    return step


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=100_000, help="env steps to train for")
    args = parser.parse_args(argv)
    generator = np.random.default_rng(args.seed + 1)  # not the stream that the env slips by

    with envloom.make(ENV, seed=args.seed) as env:
        table = np.ones((env.observation_space.n, env.action_size))  # hopeful, so it tries all
        steps, returns = 0, []
        while steps < args.steps:
            last = play(env, table, generator, pace=1 - steps / args.steps)
            steps += last.episode_length
            returns.append(last.episode_return)
            if len(returns) == REPORT_EVERY:
                print(f"steps {steps} episodes {len(returns)} return {np.mean(returns):.2f}")
                returns.clear()

    with envloom.make_vec(ENV, 10, backend="serial") as envs:
        best = table.argmax(1)
        print(envloom.evaluate(envs, lambda step: best[step.obs], 100, seed=1000 + args.seed))


if __name__ == "__main__":
    main()
