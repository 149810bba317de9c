"""One fit, which a host drives step by step. It checks itself, so that it does no harm.

The newest values of each series are held out for the first steps. They then decide how much of the
move from the starting weights to keep, and size the spread. The other steps train on all values.
"""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from koss_plugins.networks import DivergenceError, Forecast
from koss_plugins.networks.filtering import FilterNetwork
from koss_plugins.training.calibration import calibrate
from koss_plugins.training.objective import Criterion, Trial, loss_scale, objective, scored
from koss_plugins.training.origins import Draw, Panel, Part, Sampler
from koss_plugins.training.window_map import fit_window_map, map_steps, newcomers

_CHECK_AT = 0.5  # of the steps
_TRIAL_DRAWS, _SPREAD_ORIGINS = 3, 256
_SHARES = (1.0, 0.6, 0.3)  # of the move
_MAP_SHARES = ((0.3, 0.7), (0.9,))  # of a forecast, and of a newcomer's
_LATER_MAP_STEPS = 0.3  # of those before the check
_PRIOR_HORIZONS = 12  # so many held-out horizons count as much as the network's own spread
_CAUTION = 0.5  # standard errors
_SETBACK = 0.05  # a rise of the loss on values that have since been trained on
_FAR, _DIVERGED = 4.0, 30.0  # times the usual error
_ATTEMPTS = 20


class Step(NamedTuple):
    loss: Tensor
    """An error measure is in units of each series' usual error."""
    forecast: Forecast
    draw: Draw


class _Optimism(NamedTuple):
    """How much larger errors are on unseen values than on those that were trained on, as a log.

    Many held-out values measure it. With few, any gain in the loss that they didn't bear out is
    taken for it.
    """

    trust: float = 1.0
    measured: float = 0.0
    honest_loss: float = 0.0
    """Of `trial`: that of the starting weights, less the gain that held-out values bore out."""
    trial: Trial | None = None

    def at(self, loss: float) -> float:
        return self.trust * self.measured + (1 - self.trust) * max(0, self.honest_loss - loss)


def _check_convergence(trials: dict[float, Trial]) -> None:
    """Refuse a move that does harm and goes absurdly far, or far even when it is cut short."""
    start, whole, least = trials[0], trials[1], trials[min(_SHARES)]
    is_near = start.distance(whole) < _DIVERGED * max(1, start.error)
    if not (
        whole.loss < start.loss or (is_near and start.distance(least) < 1 + _FAR * start.error)
    ):
        raise DivergenceError("the forecasts of held-out values are far outside the data")


class Fit:
    """`model` holds `network`, and any other weights that the host trains.

    `sample` is the training part, or as much of it as memory allows. Every process of a
    distributed fit has the same one, and so comes to the same decisions.
    """

    def __init__(
        self,
        model: nn.Module,
        network: FilterNetwork,
        sample: Panel,
        sampler: Sampler,
        criterion: Criterion,
    ) -> None:
        self.model, self.network, self.sample, self.criterion = model, network, sample, criterion
        self.generator, self.step = torch.Generator(), 0
        self.steps: int | None = None
        self.share: float | None = None
        """How much of each move the weights keep. It is None until the check."""
        self._kept: list[Tensor] = []
        self._checked: list[Tensor] = []
        self._held_out: Trial | None = None
        """The trial that the check chose."""
        self._optimism = _Optimism()

        network.window_map.requires_grad_(False)  # a host's fine-tuning may have thawed it
        network.aim_at(criterion.quantile)
        with self._evaluating():
            calibrate(network, sample, sampler)
        whole_horizon = sampler.whole_horizon or bool(
            criterion.is_absolute and network.config.spectral_loss
        )
        sampler = sampler.shortened(network.periods.values)
        _, border, end = sample.borders(sampler.horizon)
        held_out = int((end - border).median()) if sample.series.values.shape[1] > 1 else 0
        self.sampler = dataclasses.replace(sampler, whole_horizon=whole_horizon, held_out=held_out)

    def begin(self, steps: int, seed: int) -> None:
        """Without this call steps go unchecked, as a learning-rate finder wants them."""
        self.sample = self.sample.to(self.network.spread.device)
        self.generator.manual_seed(seed)
        self.steps, self._kept = steps, self._weights()
        if not steps:
            self._finish()

    def take_step(self, panel: Panel) -> Step:
        self.network.count_step()
        draw = self._draw(panel)
        forecast = self.network(draw.window, draw.ahead)
        if self.steps is not None and not forecast.is_finite():
            raise DivergenceError(f"at step {self.step} the forecasts are not finite")
        found = scored(draw, forecast, self.criterion, loss_scale(draw, forecast))
        loss = objective(found, self.criterion, self.network.config.spectral_loss)
        penalty = self.network.penalty()
        return Step(loss + (penalty - penalty.detach()), forecast, draw)

    def after_update(self, step: int) -> None:
        """`step` counts the optimizer's updates in this fit."""
        if self.steps is None or step == self.step:
            return
        self.step = step
        if self.share is None:
            if step >= _CHECK_AT * self.steps:
                self._check()
        elif self.share < 1:
            self._move(self._kept, self._weights(), self.share)
            self._kept = self._weights()
        if step == self.steps and self.share:
            self._finish()

    def _draw(self, panel: Panel) -> Draw:
        """A batch may hold nothing to train on. The sample then stands in."""
        parts: tuple[Part, ...] = ("earlier", "all") if self.share is None else ("all",)
        for part in parts:
            for source in (panel, *[self.sample] * _ATTEMPTS):
                if draw := self.sampler.draw(source, part, self.generator):
                    return draw
        raise ValueError(
            "there is nothing to train on: no series has an observation, and a later one within "
            "the horizon that has weight. Set max_steps=0 to forecast without training"
        )

    def _trained(self) -> list[nn.Parameter]:
        return [weight for weight in self.model.parameters() if weight.requires_grad]

    def _weights(self) -> list[Tensor]:
        return [weight.detach().clone() for weight in self._trained()]

    @torch.no_grad()
    def _move(self, start: list[Tensor], goal: list[Tensor], share: float) -> None:
        for weight, first, last in zip(self._trained(), start, goal, strict=True):
            weight.copy_(torch.lerp(first, last, share) if share else first)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        was_training = self.network.training
        with torch.no_grad():
            self.network.eval()
            yield
        self.network.train(was_training)

    def _trial(self, part: Part, sampler: Sampler | None = None) -> Trial:
        sampler = sampler or self.sampler
        generator, count = torch.Generator().manual_seed(1), _TRIAL_DRAWS
        if self.network.shapes.extras:  # a spread can't be told from few origins
            count *= min(max(1, _SPREAD_ORIGINS // self.sampler.origins), 4)
        draws = (sampler.draw(self.sample, part, generator) for _ in range(count))
        return Trial(self.network, self.criterion, [draw for draw in draws if draw])

    def _horizons(self, part: Part) -> float:
        """About how many independent forecasts a part holds."""
        start, border, end = self.sample.borders(self.sampler.horizon)
        values = (end - (border if part == "held out" else start)).sum()
        return float(values) * self.sample.series.values.shape[1] / self.sampler.horizon

    def _check(self) -> None:
        before, trained, self.share = self._kept, self._weights(), 0.0
        with self._evaluating():
            self.network.spread.fill_(1)
            self._move(before, trained, 0)
            trials = {0.0: (start := self._trial("held out"))}
            if start.draws:
                if self.network.shapes.extras:  # a host's loss may have weights, so score them now
                    everything = self._trial("all")
                    _ = everything.best_spread, start.best_spread
                for share in _SHARES:
                    self._move(before, trained, share)
                    trials[share] = start.again()
                _check_convergence(trials)
                self.share = self._best_share(trials)
                self._move(before, trained, self.share)
                kept = self._weigh_map(trials[self.share])
                self._held_out = kept if self.share else None
                if kept is not start and self.network.shapes.extras:
                    self._measure_optimism(everything, start, kept)
        self._kept = self._checked = self._weights()
        if not self.share:
            self._finish()

    def _fit_map(self, part: Part, length: float) -> bool:
        values = int(self.sample.series.mask.sum())
        steps = round(length * map_steps(self.steps or 0, values)) * self.network.takes_window_map
        afresh = part == "earlier"
        return steps > 0 and fit_window_map(
            self.network, self.sample, self.sampler, part, steps, afresh
        )

    def _weigh_map(self, without: Trial) -> Trial:
        """Fit the window map, and give it the share that held-out values bear out."""
        if not self._fit_map("earlier", 1):
            return without
        percent, kept = self.network.window_map.percent, [0, 0]
        short = newcomers(self.network, self.sampler)
        starts = [without, *([self._trial("held out", short)] if short else [])]
        for kind, start in enumerate(starts):
            trials = {0.0: start}
            for share in _MAP_SHARES[kind] if start.draws else ():
                percent.values = (round(100 * share),) * 2
                trials[share] = start.again()
            kept[kind] = round(100 * self._best_share(trials)) if start.draws else 0
        percent.values = tuple(kept)
        return without.again() if any(kept) else without

    def _measure_optimism(self, everything: Trial, start: Trial, kept: Trial) -> None:
        """Two trials of the starting weights, and the held-out one of those that were kept."""
        loss, held_out_loss = everything.best_spread.log_loss, start.best_spread.log_loss
        seen, unseen = self._trial("earlier").best_spread, kept.best_spread
        trust = self._trust("held out")
        gain = trust * (held_out_loss - unseen.log_loss)
        measured = max(0, unseen.log_factor - seen.log_factor)
        self._optimism = _Optimism(trust, measured, loss - gain, everything)
        self.network.spread.fill_(math.exp(trust * unseen.log_factor))  # should the host stop early

    def _finish(self) -> None:
        """Go back to the check if the later steps went wrong, and size the spread."""
        with self._evaluating():
            self.network.spread.fill_(1)
            then = self._held_out
            if then is not None and not then.again().loss < then.loss + _SETBACK:
                self._move(self._checked, self._checked, 0)
            if self.network.window_map.percent.values[0]:
                self._fit_map("all", _LATER_MAP_STEPS)
            if self.network.shapes.extras:
                first = self._optimism.trial
                best = (self._trial("all") if first is None else first.again()).best_spread
                log_factor = self._trust("all") * best.log_factor + self._optimism.at(best.log_loss)
                self.network.spread.fill_(math.exp(log_factor))

    def _best_share(self, trials: dict[float, Trial]) -> float:
        """A move must gain more than chance would give one of its size."""
        noise, error = _CAUTION / math.sqrt(self._horizons("held out")), trials[0].error + 1e-12
        moves = {share: trials[0].distance(trial) / error for share, trial in trials.items()}
        return min(trials, key=lambda share: trials[share].loss + noise * min(1, moves[share]))

    def _trust(self, part: Part) -> float:
        """The more values there are to go by, the further they move the spread."""
        return self._horizons(part) / (self._horizons(part) + _PRIOR_HORIZONS)
