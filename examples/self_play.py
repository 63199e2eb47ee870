"""Self-play on Connect Four: one network takes both seats, and learns by PPO with action masks.

At the end it plays against a random player, whom it has never met.
"""

import argparse

import torch
from torch import nn
from torch.distributions import Categorical

import envloom

ENV, NUM_ENVS, HORIZON = "pettingzoo.classic.connect_four_v3", 32, 32
DISCOUNT, GAE_LAMBDA, CLIP, ENTROPY = 0.9, 0.5, 0.2, 0.2
LEARNING_RATE, EPOCHS, MINIBATCHES = 3e-3, 2, 8
SEATS = {"first": ["player_0"], "second": ["player_1"]}


class Player(nn.Module):
    """Rates every column in the same way: by the cells around the one where a piece would land."""

    def __init__(self):
        super().__init__()
        self.patterns = nn.Conv2d(3, 32, 7, padding=3)
        self.actor = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))
        self.critic = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, board):
        empty = board[:, 2:]
        landing = empty * (empty.cumsum(2) == empty.sum(2, keepdim=True))  # a column's lowest gap
        columns = (self.patterns(board) * landing).sum(2).relu().mT  # [boards, columns, patterns]
        return self.actor(columns).squeeze(-1), self.critic(columns.amax(1)).squeeze(-1)

    def judge(self, board, legal):
        logits, value = self(board)
        return Categorical(logits=logits.masked_fill(~legal, -1e9), validate_args=False), value

    @torch.no_grad()
    def explore(self, step):  # the step has a row for each game: the player whose turn it is
        choice, value = self.judge(step.obs, step.action_mask)
        action = choice.sample()
        return envloom.Decision(action, log_prob=choice.log_prob(action), value=value)

    @torch.no_grad()
    def exploit(self, step):
        return self.judge(step.obs, step.action_mask)[0].mode


def planes(obs):
    """The mover's pieces, the rival's, and the empty cells, as `[boards, 3, rows, columns]`."""
    pieces = obs["observation"].float()
    return torch.cat([pieces, 1 - pieces.sum(-1, keepdim=True)], -1).movedim(-1, 1)


def play_at_random(step):
    return torch.multinomial(step.action_mask.float(), 1)


@torch.no_grad()
def advantages_and_targets(player, data):
    """An entry runs from a player's move to its next turn, so it includes the rival's reply."""
    value, future = data.extras["value"], torch.zeros(data.shape)
    future[data.mask] = player(data.final_obs[data.mask])[1]
    advantage = data.reward + DISCOUNT * future * ~data.terminated - value
    later = torch.zeros(data.shape[1:])  # the advantage of each player's next move
    for t in reversed(range(len(data))):
        advantage[t] += DISCOUNT * GAE_LAMBDA * later * ~data.done[t]
        later = torch.where(data.mask[t], advantage[t], later)  # a player who waits has no entry
    return advantage, advantage + value


def learn(player, optimizer, data):
    columns = data.obs, data.action_mask, data.action, data.extras["log_prob"]
    columns += advantages_and_targets(player, data)
    board, legal, action, old_log_prob, advantage, target = (x[data.mask] for x in columns)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(board)).chunk(MINIBATCHES):
            choice, value = player.judge(board[rows], legal[rows])
            ratio = (choice.log_prob(action[rows]) - old_log_prob[rows]).exp()
            clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
            gain = torch.min(ratio * advantage[rows], clipped * advantage[rows])
            optimizer.zero_grad()
            ((value - target[rows]).square() - gain - ENTROPY * choice.entropy()).mean().backward()
            optimizer.step()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=50_000, help="moves to train for")
    parser.add_argument("--games", type=int, default=500, help="games to evaluate in each seat")
    args = parser.parse_args(argv)
    torch.manual_seed(args.seed)
    player = Player()
    optimizer = torch.optim.Adam(player.parameters(), fused=True)

    # By default both seats are in one group, "player", so one policy plays against itself.
    with envloom.make_multi(ENV, NUM_ENVS, seed=args.seed, array="torch", transform=planes) as envs:
        envs.reset()
        updates = args.steps // (NUM_ENVS * HORIZON)
        for update in range(updates):
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - update / updates)
            data = envloom.rollout(envs, player.explore, HORIZON)["player"]
            learn(player, optimizer, data)
            if update % 10 == 9:
                steps = (update + 1) * NUM_ENVS * HORIZON
                moves = data.episode_length[data.episode_over].float().mean()
                print(f"steps {steps} moves of a player in a game {moves:.1f}")

    # With a group for each seat, each can have its own policy and gets its own score.
    with envloom.make_multi(ENV, NUM_ENVS, groups=SEATS, array="torch", transform=planes) as envs:
        for seat in SEATS:
            policies = dict.fromkeys(SEATS, play_at_random) | {seat: player.exploit}
            returns = envloom.evaluate(envs, policies, args.games)[seat].returns
            print(f"as {seat} player: won {(returns > 0).sum()} of {len(returns)} games")


if __name__ == "__main__":
    main()
