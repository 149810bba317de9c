"""The variable correlation `S`: which series act together at each step. Its rows sum to 1."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from koss_plugins._shapes import Float, Int
from koss_plugins.layers.time_axis import at

MOST_EXACT = 50  # series
_LARGEST_LOGIT = 10.0  # so that pools add up without a maximum being taken out first

type Pool = Float[Tensor, "batch time rank k+1"]
"""What some series write to each of `rank` pools, and the weight that they write with."""


class Pools(NamedTuple):
    """What a whole panel adds up to, for rows that are only a part of it."""

    blocks: tuple[Pool, ...] = ()
    spans: Float[Tensor, "batch 1 origins spans"] | None = None
    """For the window map."""


class Alignment(NamedTuple):
    """How rows that each start at their own first observation line up as panels."""

    series: int
    delay: Int[Tensor, "rows 1"]
    """Steps from the start of a panel's time to that of the row."""
    pools: Pools = Pools()

    def together(self, x: Float[Tensor, "rows time k"]) -> Float[Tensor, "batch time series k"]:
        steps = torch.arange(x.shape[1], device=x.device) - self.delay
        return (
            (at(x, steps) * (steps >= 0)[..., None]).unflatten(0, (-1, self.series)).transpose(1, 2)
        )

    def apart(self, x: Float[Tensor, "batch time series k"]) -> Float[Tensor, "rows time k"]:
        steps = torch.arange(x.shape[1], device=x.device) + self.delay
        return at(x.transpose(1, 2).flatten(0, 1), steps)


def merged(pools: list[Pool]) -> Pool:
    """The pools of parts that end together."""
    length = max(pool.shape[1] for pool in pools)
    return torch.stack([pad(x, (0, 0, 0, 0, length - x.shape[1], 0)) for x in pools]).sum(0)


class Mixing(nn.Module):
    """`S = softmax(X Ws X^T / sqrt(d))`, with `Ws` the product of a reading and a writing factor.

    In the low-rank form each factor has a softmax of its own: series write to `rank` pools and read
    from them, and `S` is never formed. A missing value writes nothing.
    """

    is_low_rank = False
    """Whether to take that form for few series too, as a fit on a wide panel must."""

    def __init__(self, size: int, rank: int) -> None:
        super().__init__()
        self.read = nn.Linear(size, rank)
        self.write = nn.Linear(size, rank, bias=False)  # a softmax over series would cancel it

    def _written(self, X: Tensor, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        logits = _LARGEST_LOGIT * (self.write(X) / _LARGEST_LOGIT).tanh()
        return logits.exp() * mask, pad(values, (0, 1), value=1.0)

    def pool(self, X: Tensor, values: Tensor, mask: Tensor, panel: Alignment) -> Pool:
        writes, values = map(panel.together, self._written(X, values, mask))
        return writes.mT @ values

    def forward(
        self,
        X: Float[Tensor, "rows time size"],
        values: Float[Tensor, "rows time k"],
        mask: Float[Tensor, "rows time 1"],
        panel: Alignment,
        pool: Pool | None = None,
    ) -> tuple[Float[Tensor, "rows time k"], Float[Tensor, "rows time 1"]]:
        """`S values`, and the diagonal of `S`."""
        if pool is None and not self.is_low_rank and panel.series <= MOST_EXACT:
            reads, writes, values, mask = map(
                panel.together, (self.read(X), self.write(X), values * mask, mask)
            )
            S = (reads @ writes.mT / math.sqrt(X.shape[-1]) + 1e4 * (mask.mT - 1)).softmax(-1)
            own = (S * torch.eye(panel.series, device=S.device)).sum(-1, keepdim=True) * mask
            return panel.apart(S @ values), panel.apart(own)
        writes, values = map(panel.together, self._written(X, values, mask))
        pool = writes.mT @ values if pool is None else pool[:, pool.shape[1] - X.shape[1] :]
        reads = panel.together(self.read(X).softmax(-1)) / (pool[..., -1:].mT + 1e-9)
        own = (reads * writes).sum(-1, keepdim=True)
        return panel.apart(reads @ pool[..., :-1]), panel.apart(own)
