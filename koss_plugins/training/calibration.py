"""What a fit takes from the data before its first step: bounds, periods and covariates' effects."""

import dataclasses
import math

import torch
from torch import Tensor

from koss_plugins.layers.normalisation import standardise
from koss_plugins.layers.quantiles import KNOTS, pinball
from koss_plugins.layers.time_axis import Timeline
from koss_plugins.networks import Window
from koss_plugins.networks.filtering import FilterNetwork
from koss_plugins.networks.rows import Rows
from koss_plugins.training import seasonality
from koss_plugins.training.origins import Draw, Panel, Part, Sampler

_SAMPLE_VALUES, _LONGEST_SAMPLE, _SAMPLE_WIDTH = 2**17, 8192, 32
_BACKTEST_ORIGINS = 768
# The share of the loss that a choice must save. A long period that the autocorrelation shows may
# even lose a little, as the backtest's origins have seen fewer of its cycles than a forecast will.
_CALENDAR_MARGIN, _OTHER_MARGIN, _LIKELY_MARGIN, _REGRESSION_MARGIN = 0.002, 0.03, -0.01, 0.01
_SECOND_MARGIN = 0.012
_STRENGTHS = (30.0, 1000.0)
_CYCLES_FOR_REGRESSION = 4


class _Backtest:
    """The log of the network's loss on one draw, relative to its first, under changing settings."""

    def __init__(self, network: FilterNetwork, draw: Draw) -> None:
        self.network, self.rows, self.ahead = network, network.rows(draw.window), draw.ahead
        self.target, self.weight = (x.view_as(draw.ahead.steps) for x in (draw.target, draw.weight))
        usual = self.rows.values.diff(dim=1).abs().sqrt().mean((1, 2)).nan_to_num().square()
        self.negligible = 1e-3 * usual * self.weight.sum((1, 2))
        self.first: Tensor | None = None

    @classmethod
    def of(
        cls, network: FilterNetwork, panel: Panel, sampler: Sampler, part: Part, longest: int
    ) -> "_Backtest | None":
        sampler = sampler.shortened([2 * longest])
        origins = _BACKTEST_ORIGINS * math.ceil(sampler.lookback / 1100)
        sampler = dataclasses.replace(sampler, origins=origins, whole_horizon=False)
        draw = sampler.draw(panel, part, torch.Generator().manual_seed(0))
        return None if draw is None else cls(network, draw)

    def __call__(self, spread: float = 1.0) -> float:
        found = self.network.distribution(self.network.scan(self.rows), self.ahead)
        quantiles = (found.median + spread * found.deviations).maximum(found.limits.lower)
        per_row = (pinball(self.target[..., None] - quantiles, KNOTS) * self.weight).sum((1, 2))
        if self.first is None:
            self.first = per_row + self.negligible + 1e-30
        # Bounded, so that no one series decides.
        ratio = ((per_row + self.negligible) / self.first + 1e-3).log().clamp(max=1)
        counts = self.weight.sum((1, 2)).sqrt() * (self.first > 1e-12)
        loss = float((ratio * counts).sum() / counts.sum().clamp(min=1e-9))
        return loss if math.isfinite(loss) else math.inf


def _spaced(panel: Panel, most: int) -> Tensor:
    """Some batch rows."""
    values = panel.series.values
    count = min(len(values), max(4, most))
    return torch.linspace(0, len(values) - 1, count, device=values.device).long()


def _newest(panel: Panel, ends: Tensor) -> tuple[Rows, Tensor]:
    """A bounded sample of the values before `ends`, and their weights."""
    length = min(panel.series.values.shape[-1], _LONGEST_SAMPLE)
    rows = _spaced(panel, _SAMPLE_VALUES // length)
    weights = Panel(panel.series._replace(values=panel.weights(), past=None, future=None))
    sample, weight = (Rows.of(x.windows(rows, ends[rows] - 1, length, 0)) for x in (panel, weights))
    return sample, weight.values * weight.mask


def _find_periods(network: FilterNetwork, panel: Panel, sampler: Sampler, sample: Rows) -> None:
    """The autocorrelation proposes, and a backtest decides: one period first, and then a second."""

    def choose(choices: dict[tuple[int, ...], float]) -> None:
        """Each choice has its margin."""
        longest = max(map(max, choices), default=0)
        if choices and (loss := _Backtest.of(network, panel, sampler, "all", longest)):
            losses = {network.periods.values: loss()}
            for periods, margin in choices.items():
                network.periods.values = periods
                losses[periods] = loss() + margin
            network.periods.values = min(losses, key=losses.__getitem__)

    network.periods.values, length = (), sample.values.shape[1]
    if length < 6:
        return
    x, mask = sample.values[..., 0], sample.mask[..., 0]
    strength = seasonality.strengths(x, mask, sampler.lookback)
    usual = seasonality.calendar(length, sampler.lookback)
    singles = [*seasonality.first_periods(strength, usual), *seasonality.steadiest(x, mask, usual)]
    choose({(p,): _CALENDAR_MARGIN if p in usual else _OTHER_MARGIN for p in singles})
    chosen: tuple[int, ...] = network.periods.values
    for first in chosen:
        pairs: dict[tuple[int, ...], float] = {}
        for other in (*singles, seasonality.unexplained_peak(strength, first)):
            if other is not None and max(first, other) >= 1.5 * min(first, other):
                pairs[min(first, other), max(first, other)] = _OTHER_MARGIN
        for short in {first, *(pair[0] for pair in pairs)}:
            longer = seasonality.next_on_calendar(short)
            if longer and first in (short, longer) and longer < min(sampler.lookback, 0.8 * length):
                is_likely = seasonality.stands_out(strength, short, longer)
                pairs[short, longer] = _LIKELY_MARGIN if is_likely else _SECOND_MARGIN
        choose(pairs)


def _fit_regression(network: FilterNetwork, panel: Panel, sampler: Sampler) -> None:
    """Held-out values say whether effects add or multiply, and how far series may differ."""
    drivers, periods = network.drivers, network.periods.values
    assert drivers is not None
    assert drivers.regression is not None
    regression, (start, border, end) = drivers.regression, panel.borders(sampler.horizon)
    history = min(sampler.lookback, int((end - start).median()))
    regression.period.values = tuple(
        p for p in periods[:1] if _CYCLES_FOR_REGRESSION * p <= history
    )

    time = Timeline(network.config.scans)

    def pool(rows: Rows, weight: Tensor, multiply: bool) -> None:
        regression.multiply.fill_(multiply)
        regression.calibrate(rows.values, drivers.timed(rows).so_far(), rows.mask, weight, time)

    if loss := _Backtest.of(network, panel, sampler, "held out", sampler.lookback // 12):
        losses, earlier = {(False, 0.0): loss() - _REGRESSION_MARGIN}, _newest(panel, border)
        for multiply in (False, True)[: 1 + network.bounds.is_nonnegative]:
            pool(*earlier, multiply)
            for strength in _STRENGTHS:
                regression.strength.fill_(strength)
                losses[multiply, strength] = loss()
        multiply, strength = min(losses, key=losses.__getitem__)
        pool(*_newest(panel, end), multiply)
        regression.strength.fill_(strength)


def _read_values(network: FilterNetwork, panel: Panel, sampler: Sampler) -> None:
    """The series' scale, the bounds that they keep, and what follows where they are flat."""
    whole = panel.series.part(_spaced(panel, 8 * _SAMPLE_VALUES // panel.series.values.shape[-1]))
    rows = Rows.of(Window(whole.values, whole.mask))
    network.bounds.calibrate(rows.values, rows.mask, sampler.horizon)
    frame = standardise(rows.values[..., 0], rows.mask[..., 0])
    if not frame.is_flat.all():
        network.window_map.typical_scale.copy_(frame.scale[~frame.is_flat].median())
    reach = sampler.lookback, sampler.horizon
    network.flat.calibrate(rows.values[..., 0], rows.mask[..., 0], *reach, network.aims_at_mean)


@torch.no_grad()
def calibrate(network: FilterNetwork, panel: Panel, sampler: Sampler) -> None:
    together = panel.thinned(_SAMPLE_WIDTH, torch.Generator().manual_seed(0)).series
    newest = (x[..., -_LONGEST_SAMPLE:] for x in together[:2])
    network.look_at(Window(*newest), panel.series.values.shape[1])

    panel = panel.apart()
    whole, drivers, extrapolation = panel.series, network.drivers, network.extrapolation
    regression = None if drivers is None else drivers.regression
    _read_values(network, panel, sampler)
    if whole.dt is not None:
        steps = whole.dt[whole.mask & (whole.dt > 0)]
        network.typical_dt.fill_(steps.median() if len(steps) else 1.0)
    sample, _ = _newest(panel, panel.borders(sampler.horizon)[2])
    if drivers is not None:
        drivers.calibrate(sample)
    network.window_map.percent.values = (0, 0)
    if regression is not None:
        regression.strength.zero_()
    if extrapolation is not None:
        extrapolation.share.zero_()

    if network.config.periods is None:
        _find_periods(network, panel, sampler, sample)
    if regression is not None:
        _fit_regression(network, panel, sampler)
    if extrapolation is not None and (loss := _Backtest.of(network, panel, sampler, "all", 0)):
        extrapolation.calibrate(lambda: loss(spread=0))
