"""Trains a recurrent policy by REINFORCE, on rollouts in which episodes end at any step.

An episode shows a cue on its first step, and pays 1 if the action on its last step names the cue.
`resets` zeroes the state where an episode begins, so a whole rollout is one call.
"""

import torch

import onnxrnn

STEPS, ENVIRONMENTS, CUES = 48, 32, 3


class Policy(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.memory = onnxrnn.nn.GRU(CUES, 32)
        self.actions = torch.nn.Linear(32, CUES)

    def forward(self, seen: torch.Tensor, begins: torch.Tensor) -> torch.distributions.Categorical:
        features, _ = self.memory(seen, resets=begins)
        return torch.distributions.Categorical(logits=self.actions(features))


def rollout() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """What is seen, where episodes begin, and each step's episode's cue."""
    begins = torch.rand(STEPS, ENVIRONMENTS) < 0.2
    begins[0] = True
    cues = torch.randint(CUES, (STEPS + 1, ENVIRONMENTS)).gather(0, begins.cumsum(0))
    return torch.nn.functional.one_hot(cues, CUES).float() * begins.unsqueeze(2), begins, cues


def main() -> None:
    torch.manual_seed(0)
    policy = Policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.02)
    for update in range(61):
        seen, begins, cues = rollout()
        ends = begins.roll(-1, 0)
        choices = policy(seen, begins)
        actions = choices.sample()
        rewards = (actions == cues)[ends].float()
        optimizer.zero_grad()
        (choices.log_prob(actions)[ends] * (rewards.mean() - rewards)).mean().backward()
        optimizer.step()
        if update % 10 == 0:
            print(f"update {update:2}: mean reward {rewards.mean():.2f}")


if __name__ == "__main__":
    main()
