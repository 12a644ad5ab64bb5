"""How held-out endings fare under the rewards of the user's own."""

import math

import torch

from storyray.training.discrimination import Written
from storyray.training.phase import Workbench

OWN_REWARD = "own_reward"
"""Their weighted sum. Unlike the discriminator's score, it means the same at every step."""


def measure_rewards(bench: Workbench, written: Written) -> dict[str, float]:
    """Each mean, and as `_high` the top of its 95% interval over the stories."""
    rewards, figures = bench.settings.own_rewards, {}
    scores = {
        f"reward/{name}": torch.cat([torch.zeros(0), *(each.scores[name] for _, each in written)])
        for name in rewards
    }
    if any(reward.weight for reward in rewards.values()):
        weighted = [reward.weight * scores[f"reward/{name}"] for name, reward in rewards.items()]
        scores[OWN_REWARD] = torch.stack(weighted).sum(0)
    for name, values in scores.items():
        powers = torch.stack([values.double().pow(power).sum() for power in range(3)])
        count, total, squares = bench.team.sum(powers).tolist()
        variance = max(squares - total**2 / count, 0) / max(count - 1, 1)
        figures[name] = total / count
        figures[f"{name}_high"] = total / count + 1.96 * math.sqrt(variance / count)
    return figures
