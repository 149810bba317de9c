"""The plan of a staged search: which trial comes next, given how the earlier ones ended."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from koss_plugins.tuning.judging import Origins, noise

_VALUES_OF_A_RANGE = 129


def _values(distribution: Any) -> list[Any]:
    """Its choices, or evenly spaced values from one end of it to the other."""
    if isinstance(distribution, CategoricalDistribution):
        return list(distribution.choices)
    low, high, step = distribution.low, distribution.high, distribution.step
    values = (np.geomspace if distribution.log else np.linspace)(low, high, _VALUES_OF_A_RANGE)
    if step:
        values = low + step * ((values - low) / step).round()
    kind = int if isinstance(distribution, IntDistribution) else float
    return list(dict.fromkeys(map(kind, values.clip(low, high))))


def held_or_middle(distribution: BaseDistribution, settings: Mapping[str, Any], name: str) -> Any:
    """A setting if it is within a distribution, or else the middle of that.

    Args:
        distribution: The values that are allowed.
        settings: Values by name.
        name: The one to look up. It may be absent.
    """
    try:
        if distribution._contains(distribution.to_internal_repr(settings[name])):
            return settings[name]
    except KeyError, TypeError, ValueError:
        pass
    values = _values(distribution)
    return values[len(values) // 2]


def baseline_of(
    distributions: Mapping[str, BaseDistribution], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """The values of a first trial.

    Args:
        distributions: What may be tried, by name.
        defaults: The values to take, where they are allowed.
    """
    return {name: held_or_middle(each, defaults, name) for name, each in distributions.items()}


def _farthest_first(distribution: BaseDistribution, default: Any) -> deque[Any]:
    """The other values, each as far as can be from all before it. Ties go to the later one."""
    values = _values(distribution)
    if not isinstance(distribution, CategoricalDistribution):
        values = sorted([default, *(x for x in values if not math.isclose(x, default))])
    values.reverse()
    places, order = np.arange(len(values)), deque[Any]()
    distances = abs(places - values.index(default))
    while distances.any():
        order.append(values[farthest := distances.argmax()])
        distances = np.minimum(distances, abs(places - farthest))
    return order


@dataclass(eq=False)
class Trial:
    """One configuration, and how it fared.

    Args:
        config: The searched values by name.
        stage: The name of the one that it changes.
        start: The trial that it changes, and has to beat. The first trial has none.
        has_ended: Whether it has finished, failed or been stopped.
        losses: Its `pooled` validation losses, if it finished.
        failure: Why it failed.
        seconds: How long it ran.
    """

    config: dict[str, Any]
    stage: str = "baseline"
    start: "Trial | None" = None
    has_ended: bool = False
    losses: np.ndarray | None = None
    failure: str = ""
    seconds: float = math.nan

    @property
    def loss(self) -> float:
        """The mean validation loss."""
        return math.inf if self.losses is None else float(self.losses.mean())


class StagedPlan:
    """The first trial is the baseline. Each stage then changes one value in the best so far.

    A stage may use an equal share of the trials that are left, and runs half of them first. It
    ends there unless one differs from its start by more than the noise. Trials that remain at the
    end go to the stages that were still showing an effect.

    Args:
        distributions: What may be tried, by name.
        order: The names, in the order of their stages.
        defaults: The baseline's values.
        num_samples: The most trials to run.
        origins: Where the trials are scored.
    """

    def __init__(
        self,
        distributions: Mapping[str, BaseDistribution],
        order: Sequence[str],
        defaults: Mapping[str, Any],
        num_samples: int,
        origins: Origins,
    ) -> None:
        self.num_samples, self.origins = num_samples, origins
        baseline = baseline_of({name: distributions[name] for name in order}, defaults)
        self._untried = {n: _farthest_first(distributions[n], baseline[n]) for n in order}
        self._stages = deque(name for name in order if self._untried[name])
        self.trials = [Trial(baseline)]
        self._round: list[Trial] = []
        self._asked = self._rest_of_share = 0
        self._plan_round()
        self.most_at_once = len(self.trials)
        """The baseline runs beside the first round. A later round is seldom much larger."""

    def ask(self) -> Trial | None:
        """The next trial. There is none while it depends on one that is running, or at the end."""
        if self._asked == len(self.trials):
            return None
        self._asked += 1
        return self.trials[self._asked - 1]

    def tell(self, trial: Trial, losses: Any, failure: str = "", seconds: float = math.nan) -> None:
        """Take the end of a trial.

        Args:
            trial: What `ask` gave.
            losses: Its `pooled` validation losses, or None if it didn't finish.
            failure: Why it failed.
            seconds: How long it ran.
        """
        trial.losses = None if losses is None else np.asarray(losses)
        trial.has_ended, trial.failure, trial.seconds = True, failure, seconds
        if self.is_over:
            self._plan_round()

    @property
    def is_over(self) -> bool:
        """Whether every planned trial has ended."""
        return all(trial.has_ended for trial in self.trials)

    @property
    def best(self) -> Trial:
        """The trial with the lowest score."""
        return min(self.trials, key=self.score)

    def noise(self, trial: Trial) -> float:
        """How far its loss may differ from its start's by chance, or 0 if either has none.

        Args:
            trial: One of `trials`.
        """
        if trial.losses is None or trial.start is None or trial.start.losses is None:
            return 0.0
        return noise(trial.start.losses, trial.losses, self.origins)

    def score(self, trial: Trial) -> float:
        """Its loss, plus the noise of each change that led to it from the baseline.

        So a trial scores below its start only if it gains more than the noise.

        Args:
            trial: One of `trials`.
        """
        earlier = trial.start
        inherited = 0.0
        while earlier is not None:
            inherited, earlier = inherited + self.noise(earlier), earlier.start
        return trial.loss + self.noise(trial) + inherited

    def _shows_effect(self, trial: Trial) -> bool:
        """A trial that fails counts, as another value may do better."""
        assert trial.start is not None
        return not abs(trial.loss - trial.start.loss) <= self.noise(trial)

    def _plan_round(self) -> None:
        left = self.num_samples - len(self.trials)
        if any(map(self._shows_effect, self._round)) and self._untried[self._round[0].stage]:
            if self._rest_of_share:
                count, self._rest_of_share = self._rest_of_share, 0
                self._add_round(self._round[0].stage, count)
                return
            self._stages.append(self._round[0].stage)
        if left and self._stages:
            share = math.ceil(left / len(self._stages))
            self._rest_of_share = share // 2
            self._add_round(self._stages.popleft(), share - self._rest_of_share)

    def _add_round(self, stage: str, count: int) -> None:
        start, untried = self.best, self._untried[stage]
        values = [untried.popleft() for _ in range(min(count, len(untried)))]
        self._round = [Trial(start.config | {stage: value}, stage, start) for value in values]
        self.trials += self._round
