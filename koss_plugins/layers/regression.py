"""The effects of covariates, from a regression of the target's innovations on theirs.

Each series has its own coefficients, which follow from its history up to each step. They start
from, and are drawn towards, those of the whole training part. The filters then see the series
without the effects, so a jump that a covariate explains is no outlier.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from koss_plugins._shapes import Bool, Float
from koss_plugins.layers.filters import Ahead, Observations, is_phase_known, track
from koss_plugins.layers.innovations import LEAST_SIZE
from koss_plugins.layers.periods import SavedIntegers
from koss_plugins.layers.time_axis import Timeline, Trail

_KNEES = (-0.8, 0.0, 0.8)  # in standard deviations
_MOST_BENT = 12  # with more covariates than this, each acts by a straight line
_UPDATE_EVERY, _SOLVER_STEPS, _POOLED_ROUNDS = 16, 8, 4
_LEVEL_DECAY, _SEASON_DECAY, _SIZE_DECAY = 0.9, 0.85, 0.98
_OUTLIER = 3.0  # sizes; a residual beyond that pulls no harder
_LARGEST_LOG_EFFECT = 7.0
_LEAST_RIDGE = 1e-4  # of the diagonal: in float32, terms that move together need it


class Effects(NamedTuple):
    multiply: Tensor
    pooled: Float[Tensor, " terms"]
    own: Trail
    """How each series' coefficients differ from those."""
    mean: Trail
    """Of the terms. About that, a change of coefficient doesn't move the series' level."""

    def of(self, terms: Float[Tensor, "batch *steps terms"], ahead: Ahead | None = None) -> Tensor:
        """At each step, or at the steps ahead by the coefficients of their origin."""
        own, mean = (x.now if ahead is None else ahead.latest(x) for x in (self.own, self.mean))
        offset = (own * mean).sum(-1, keepdim=True)
        return ((self.pooled + own) * terms).sum(-1, keepdim=True) - offset

    def of_each(self, terms: Float[Tensor, "batch *steps terms"], ahead: Ahead) -> Tensor:
        """What each term adds at the steps ahead."""
        return (self.pooled + ahead.latest(self.own)) * terms

    def split(self, effect: Tensor) -> tuple[Tensor, Tensor]:
        """What to add, and what to multiply by."""
        factor = (effect * self.multiply).clamp(-_LARGEST_LOG_EFFECT, _LARGEST_LOG_EFFECT).exp()
        return effect * ~self.multiply, factor


class Regression(nn.Module):
    pooled: Tensor
    variance: Tensor
    """Of each term's innovations in the training part."""
    strength: Tensor
    """How many steps of a series count as much as the pooled coefficients. 0 is no regression."""
    multiply: Tensor
    log_offset: Tensor
    bends: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.knees = _KNEES if features <= _MOST_BENT else ()
        self.period = SavedIntegers()
        """The one whose season the innovations are free of, if any."""
        terms = features * (1 + len(self.knees))
        self.register_buffer("pooled", torch.zeros(terms))
        self.register_buffer("variance", torch.ones(terms))
        self.register_buffer("strength", torch.zeros(()))
        self.register_buffer("multiply", torch.tensor(False))
        self.register_buffer("log_offset", torch.ones(()))
        self.register_buffer("bends", torch.zeros(features))

    def terms(self, z: Float[Tensor, "*batch features"]) -> Float[Tensor, "*batch terms"]:
        """Each standardised covariate, and hinges that let its effect bend."""
        hinges = ((z - knee if knee >= 0 else knee - z).relu() * self.bends for knee in self.knees)
        return torch.cat([z, *hinges], -1)

    def _whitened(self, x: Tensor, belief: Tensor, time: Timeline) -> Tensor:
        """The innovations of each channel under one linear filter."""
        seen = Observations(x, belief, time=time)
        for period in self.period.values:
            season = track(seen, x.new_full((1,), _SEASON_DECAY), period)
            weight = belief * is_phase_known(seen, period).lagged(period)
            seen = Observations(x - season.lagged(period), weight, time=time)
        level, is_seen = track(seen, x.new_full((1,), _LEVEL_DECAY)), seen.weight > 0
        return (seen.values - level.lagged()) * (is_seen & (time.total(is_seen).now > 1))

    def _outlyingness(self, residual: Tensor, time: Timeline) -> Tensor:
        """Each residual in units of the size of the earlier ones times `_OUTLIER`."""
        root, is_scored = residual.abs().sqrt(), residual != 0
        seen = Observations(root, is_scored.to(root.dtype), time=time)
        roots = track(seen, root.new_full((1,), _SIZE_DECAY))
        size = torch.where(time.total(is_scored).now > 3, roots.lagged(), roots.now).square()
        return (residual.abs() / (_OUTLIER * size + LEAST_SIZE)).clamp(max=1e6)

    def _innovations(
        self, y: Tensor, terms: Tensor, mask: Tensor, time: Timeline
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Of the target less the pooled effects, and of the terms, with each step's weight.

        A first pass finds the wild values, which would otherwise spoil many later innovations.
        """
        y = torch.where(self.multiply, (y.clamp(min=0) + self.log_offset).log(), y)
        terms = terms - time.first(terms)
        rest = (y - time.first(y)).to(terms.dtype) - (terms * self.pooled).sum(-1, keepdim=True)
        wildness = self._outlyingness(self._whitened(rest, mask.to(rest.dtype), time), time)
        whitened = self._whitened(
            torch.cat([rest, terms], -1), mask / (1 + wildness.square()), time
        )
        residual, changes = whitened.tensor_split([1], -1)
        return residual, changes, mask / (1 + self._outlyingness(residual, time))

    def calibrate(self, y: Tensor, z: Tensor, mask: Tensor, weight: Tensor, time: Timeline) -> None:
        """The pooled coefficients, by least squares that are reweighted against outliers."""
        seen = z[mask[..., 0]]
        self.bends.copy_(((seen > seen.amin(0)) & (seen < seen.amax(0))).any(0))
        positive = y[mask & (y > 0)]
        if len(positive):
            least = positive.sort().values[len(positive) // 20]
            self.log_offset.copy_(least * (1 if len(positive) < mask.sum() else 1e-3))
        terms, weight = self.terms(z), (weight * mask).cpu()  # not every device has float64
        count = weight.sum(1, keepdim=True).clamp(min=1e-9)
        self.pooled.zero_()
        for round in range(_POOLED_ROUNDS):
            residual, changes, robust = (
                x.cpu().double() for x in self._innovations(y, terms, mask, time)
            )
            size = ((weight * residual.abs().sqrt()).sum(1, keepdim=True) / count).square()
            if not round:
                variance = (weight * changes.square()).sum((0, 1)) / count.sum()
                self.variance.copy_(variance + 1e-4 * variance.max() + 1e-12)
                least = 0.02 * size
            # Each series counts by its precision. A flat one has none to tell.
            precision = weight * robust * (least > 0) / (size + least + LEAST_SIZE).square()
            weighted = (changes * precision / (precision.sum() + 1e-300)).flatten(0, 1).T
            gram = weighted @ changes.flatten(0, 1)
            penalty = (1e-4 + 2 / count.sum()) * (gram.diagonal() + 1e-6 * self.variance.cpu())
            moment = weighted @ residual.flatten() - penalty * self.pooled.cpu()
            self.pooled += torch.linalg.solve(gram + penalty.diag(), moment).to(self.pooled)

    @torch.no_grad()
    def forward(
        self,
        y: Float[Tensor, "batch time 1"],
        terms: Float[Tensor, "batch time terms"],
        mask: Bool[Tensor, "batch time 1"],
        time: Timeline,
    ) -> Effects:
        residual, changes, robust = self._innovations(y, terms, mask, time)
        both = torch.cat([changes * robust, residual, changes], -1)
        weighted, rest = time.blocks(both, _UPDATE_EVERY).tensor_split([terms.shape[-1]], -1)
        sums = time.block_totals(weighted.mT @ rest)
        own = _solve(sums[..., 1:], self.strength.clamp(min=1) * self.variance, sums[..., 0])
        is_used = self.strength > 0
        latest = time.of_last_block(own * is_used, _UPDATE_EVERY, y.shape[1])
        mean = track(Observations(terms, mask.to(terms), None, time), terms.new_ones(1))
        return Effects(self.multiply, self.pooled * is_used, latest, mean)


def _solve(gram: Tensor, penalty: Tensor, moment: Tensor) -> Tensor:
    """Ridge regression by conjugate gradients, as exported models have no linear solver."""

    def dot(u: Tensor, v: Tensor) -> Tensor:
        return (u * v).sum(-1, keepdim=True)

    eye = torch.eye(len(penalty), dtype=gram.dtype, device=gram.device)
    gram = gram + eye * (penalty + _LEAST_RIDGE * gram)
    scale = (gram * eye).sum(-1).rsqrt()
    gram, rest = gram * scale[..., None] * scale[..., None, :], moment * scale
    size = rest.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    direction = rest = rest / size
    solution, left = torch.zeros_like(rest), dot(rest, rest)
    for _ in range(min(_SOLVER_STEPS, len(penalty))):
        pushed = dot(gram, direction[..., None, :])[..., 0]
        step = left / dot(direction, pushed).clamp(min=1e-12)
        solution, rest = solution + step * direction, rest - step * pushed
        before, left = left, dot(rest, rest)
        direction = rest + left / before.clamp(min=1e-12) * direction
    return solution * scale * size
