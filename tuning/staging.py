"""The staged order of a search, as an Optuna sampler. Ray and Optuna can both run it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler
from optuna.study import Study
from optuna.trial import FrozenTrial, TrialState
from scipy.stats.qmc import LatinHypercube


def _at(distribution: Any, share: float) -> Any:
    """The value that lies `share` of the way through a distribution."""
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices[int(share * len(distribution.choices))]
    low, high, step = distribution.low, distribution.high, distribution.step
    if distribution.log:
        value = low * (high / low) ** share
        return round(value) if isinstance(distribution, IntDistribution) else value
    if step:
        return min(high, low + step * int(share * _size(distribution)))
    return low + share * (high - low)


def _size(distribution: Any) -> float:
    if isinstance(distribution, CategoricalDistribution):
        return len(distribution.choices)
    step = distribution.step
    return round((distribution.high - distribution.low) / step) + 1 if step else math.inf


def _holds(distribution: BaseDistribution, value: Any) -> bool:
    try:
        return distribution._contains(distribution.to_internal_repr(value))
    except (TypeError, ValueError):
        return False


def share_out(trials: int, most: Sequence[float]) -> list[int]:
    """Trials for each stage: one each first, then in falling shares such as 3 : 2 : 1."""
    counts = [0] * len(most)
    for _ in range(trials):
        free = [stage for stage, limit in enumerate(most) if counts[stage] < limit]
        if free:
            counts[min(free, key=lambda stage: counts[stage] / (len(most) - stage))] += 1
    return counts


class StagedSampler(BaseSampler):
    """Trial 0 is the baseline. A later trial changes its stage's values in the best one so far.

    A stage's few trials are spread over its ranges as a Latin hypercube, with no repeats. So a
    space of few choices may need fewer than `num_samples` trials: `len(sampler)` tells.
    """

    def __init__(
        self,
        distributions: Mapping[str, BaseDistribution],
        stages: Sequence[tuple[str, ...]],
        defaults: Mapping[str, Any],
        num_samples: int,
        seed: int = 1,
    ) -> None:
        self.baseline = {
            name: defaults[name] if _holds(each, defaults.get(name, each)) else _at(each, 0.5)
            for name, each in distributions.items()
        }
        self.plan: list[dict[str, Any]] = [self.baseline]
        self.stage_of = [0]
        sizes = [math.prod(_size(distributions[name]) for name in stage) for stage in stages]
        counts = share_out(num_samples - 1, [size - 1 for size in sizes])
        for number, (stage, count) in enumerate(zip(stages, counts, strict=True), start=1):
            cube = LatinHypercube(len(stage), rng=seed + number)
            points = [{name: self.baseline[name] for name in stage}]
            while len(points) <= count:
                for shares in cube.random(count):
                    point = {
                        n: _at(distributions[n], float(s))
                        for n, s in zip(stage, shares, strict=True)
                    }
                    points += [point] * (point not in points)
            self.plan += points[1 : count + 1]
            self.stage_of += [number] * count
        self.stages = [(), *stages]

    def __len__(self) -> int:
        return len(self.plan)

    def _stage(self, trial: FrozenTrial) -> int:
        return self.stage_of[trial.number % len(self)]

    def must_wait(self, study: Study) -> bool:
        """Whether the next trial has to know how a running one ends. The first stage needn't."""
        trials = study.get_trials(deepcopy=False)
        stage = self.stage_of[len(trials) % len(self)]
        return stage > 1 and any(
            t.state == TrialState.RUNNING and self._stage(t) < stage for t in trials
        )

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, Any]:
        return {}

    def sample_relative(self, study: Study, trial: FrozenTrial, space: Any) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: Any
    ) -> Any:
        done = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        earlier = [t for t in done if self._stage(t) < self._stage(trial)]
        best = min(earlier, key=lambda t: t.values[0]).params if earlier else {}
        value = (self.baseline | best | self.plan[trial.number % len(self)]).get(param_name)
        # A space that is a function can ask for what its first call didn't.
        return value if _holds(param_distribution, value) else _at(param_distribution, 0.5)
