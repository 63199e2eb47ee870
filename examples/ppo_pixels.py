"""PPO from pixels on Procgen: trained on some levels, and tested on others.

The defaults make a short run for a CPU. Published results take --steps 25000000 and a deeper net.
"""

import argparse

import torch
from torch import nn
from torch.distributions import Categorical

import envloom

NUM_ENVS, HORIZON = 32, 32
DISCOUNT, GAE_LAMBDA, CLIP, ENTROPY_BONUS = 0.99, 0.9, 0.2, 0.01
LEARNING_RATE, EPOCHS, MINIBATCHES = 1e-3, 2, 4


class Agent(nn.Module):
    def __init__(self, actions):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 16, 4, stride=4),
            nn.ReLU(),
            nn.Conv2d(16, 32, 4, stride=2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 7 * 7, 128),
            nn.ReLU(),
            nn.Linear(128, actions + 1),
        )
        # With torch's own initial weights, a few sprites on black barely reach the last layer.
        *hidden, last = (layer for layer in self.net if hasattr(layer, "weight"))
        for layer in (*hidden, last):
            nn.init.orthogonal_(layer.weight, 0.01 if layer is last else 2)
            nn.init.zeros_(layer.bias)

    def forward(self, obs):
        output = self.net(obs)
        return Categorical(logits=output[:, 1:], validate_args=False), output[:, 0]

    @torch.no_grad()
    def act(self, step):
        choice, value = self(step.obs)
        action = choice.sample()
        return envloom.Decision(action, log_prob=choice.log_prob(action), value=value)


def channels_first(frames):
    """Runs on the device, after the bytes have been cast there."""
    return frames.div_(255).permute(0, 3, 1, 2)


@torch.no_grad()
def advantages_and_targets(agent, data):
    value = data.extras["value"]
    future = torch.cat([value[1:], agent(data.last.obs)[1][None]])
    # Where time ran out, the next obs is of another episode. Only those few final frames are made.
    future[data.truncated] = agent(data.final_obs_at(data.truncated))[1]
    advantage = (data.reward + DISCOUNT * future * ~data.terminated - value) * data.mask
    for t in reversed(range(len(data) - 1)):
        advantage[t] += DISCOUNT * GAE_LAMBDA * advantage[t + 1] * ~data.done[t]
    return advantage, advantage + value


def learn(agent, optimizer, data):
    advantage, target = advantages_and_targets(agent, data)
    advantage = (advantage - advantage[data.mask].mean()) / (advantage[data.mask].std() + 1e-8)
    real = data.mask.nonzero()
    for _ in range(EPOCHS):
        for part in real[torch.randperm(len(real))].chunk(MINIBATCHES):
            cells = part.unbind(1)  # times and envs
            choice, value = agent(data.obs_at(cells))  # the other frames stay bytes on the host
            ratio = (choice.log_prob(data.action[cells]) - data.extras["log_prob"][cells]).exp()
            clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
            gain = torch.min(ratio * advantage[cells], clipped * advantage[cells])
            error = value - target[cells]
            optimizer.zero_grad()
            (error.square() / 2 - gain - ENTROPY_BONUS * choice.entropy()).mean().backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=150_000, help="env steps to train for")
    parser.add_argument("--game", default="coinrun", help="most others learn more slowly")
    parser.add_argument("--backgrounds", action="store_true", help="as published; slower to learn")
    parser.add_argument("--levels", type=int, default=200, help="levels to train on")
    parser.add_argument("--held-out", type=int, default=100, help="levels in each other split")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)

    with envloom.make_splits(
        f"procgen/{args.game}",
        NUM_ENVS,
        train=args.levels,
        valid=args.held_out,
        test=args.held_out,
        seed=args.seed,
        env_kwargs={"use_backgrounds": args.backgrounds},
        normalize=envloom.Normalize(obs=False, gamma=DISCOUNT),
        array="torch",
        device=args.device,
        obs_dtype=torch.float32,
        transform=channels_first,
    ) as splits:
        agent = Agent(splits.action_size).to(args.device, memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(agent.parameters(), eps=1e-5, fused=True)
        untrained = envloom.evaluate(splits.test, agent.act)
        splits.train.reset()
        updates = args.steps // (NUM_ENVS * HORIZON)
        for update in range(1, updates + 1):
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - (update - 1) / updates)
            data = envloom.rollout(splits.train, agent.act, HORIZON)
            learn(agent, optimizer, data)
            if len(returns := data.episode_return[data.episode_over]):
                steps = update * NUM_ENVS * HORIZON
                print(f"steps {steps} episodes {len(returns)} return {returns.mean():.2f}")

        result = splits.evaluate(agent.act)
        print(result.test, result, f"before training: {untrained}", sep="\n")


if __name__ == "__main__":
    main()
