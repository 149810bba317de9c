"""A forecast's distribution, as its quantiles at fixed levels. All else is linear in those."""

from collections.abc import Sequence
from statistics import NormalDist

import torch
from torch import Tensor

from koss_plugins._shapes import Float

KNOTS = (0.005, 0.025, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.975, 0.995)
SCORES = tuple(map(NormalDist().inv_cdf, KNOTS))


def interpolation(levels: Sequence[float]) -> Float[Tensor, "knots levels"]:
    """Gives other quantiles, on a straight line in the normal score. Normal ones are exact."""
    knots = torch.tensor(SCORES)
    scores = torch.special.ndtri(torch.tensor(levels).clamp(1e-6, 1 - 1e-6))
    below = (torch.searchsorted(knots, scores) - 1).clamp(0, len(KNOTS) - 2)
    share = (scores - knots[below]) / (knots[below + 1] - knots[below])
    eye = torch.eye(len(KNOTS))
    return torch.lerp(eye[:, below], eye[:, below + 1], share)


def expectation() -> Float[Tensor, "knots 1"]:
    """Gives the mean."""
    return interpolation([(i + 0.5) / 2000 for i in range(2000)]).mean(1, keepdim=True)


def pinball(errors: Float[Tensor, "*batch levels"], levels: Sequence[float]) -> Tensor:
    """The mean loss of the quantiles whose outcomes lie `errors` above them."""
    level = errors.new_tensor(levels)
    return torch.maximum(level * errors, (level - 1) * errors).mean(-1)


def leaky_floor(x: Tensor, floor: Tensor) -> Tensor:
    """For training: a little of what lies below the floor stays, so that it is drawn back up."""
    return torch.where(x < floor, floor + 0.05 * (x - floor), x)
