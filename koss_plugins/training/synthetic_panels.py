"""Made-up panels: series that are alike, and that share some of their moves and seasons."""

from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

from koss_plugins.training.synthetic import Generator, Sample

_MOST_SERIES, _FEWEST_AT_FULL_LENGTH, _MOST_GROUPS = 96, 12, 4


class _Group(NamedTuple):
    """Its series are made by the same choices, and each holds a share of the same parts."""

    seed: int
    trending: bool
    base: np.ndarray
    season: np.ndarray
    shocks: np.ndarray
    base_share: float
    season_share: float


class PanelGenerator(Generator):
    def sample(self, steps: int) -> Sample:
        """Panels of one calendar, length and width, with about so many steps in all."""
        if self._chance(0.35):  # nothing in common, or each series alone
            plain = super().sample(steps)
            count = len(plain.values)
            series = count if self._chance(0.7) else 1
            return plain._replace(dt=None, series=series, delay=np.zeros(count, int))
        calendar, periods, length, horizon = self._setting()
        room = min(_MOST_SERIES, max(_FEWEST_AT_FULL_LENGTH, steps // length))
        series = min(round(self._log_uniform(3, 4 * room)), room)
        panels = range(max(1, steps // (length * series)))
        rows = [x for _ in panels for x in self._panel(series, length, periods, calendar.trending)]

        delay = np.zeros(len(rows), int)
        if self._chance(0.3):  # some series start late
            is_late = self.random.random(len(rows)) < self.random.random()
            delay = is_late * self.random.integers(length * 3 // 4, size=len(rows))
        damaged = [
            [np.pad(x, (0, late)) for x in self._damage(row[late:])]
            for row, late in zip(rows, delay, strict=True)
        ]
        values, mask, is_spike = map(np.stack, zip(*damaged, strict=True))
        return Sample(values, mask, is_spike, periods, horizon, None, series, delay)

    def _panel(
        self, series: int, length: int, periods: tuple[int, ...], trending: float
    ) -> list[np.ndarray]:
        count = self.random.integers(1, 1 + _MOST_GROUPS) if self._chance(0.55) else 1
        groups = [self._group(length, periods, self._chance(trending)) for _ in range(count)]
        longest_lag = int(self.random.integers(1, 5)) * self._chance(0.25)
        members = (groups[i % count] for i in range(series))
        return [self._member(group, periods, longest_lag) for group in members]

    def _parts(
        self, seed: int, length: int, periods: tuple[int, ...], trending: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """What isn't seasonal and what is, in units of the former's short changes."""
        self.choices = np.random.default_rng([seed, 0])
        base, unit = self._dynamics(length, periods[0] if periods else 1, trending)
        self.choices = np.random.default_rng([seed, 1])
        season = self._with_seasons(base, unit, periods, trending) - base
        self.choices = self.random
        return base / unit, season / unit

    def _group(self, length: int, periods: tuple[int, ...], trending: bool) -> _Group:
        seed, random = int(self.random.integers(2**31)), self.random
        shares = random.random() ** 1.5 * self._chance(0.8), 1 - random.random() ** 3
        is_struck = random.random(length) < self._log_uniform(0.003, 0.04) * self._chance(0.4)
        sizes = is_struck * self._log_uniform(2, 15) * self._noise(length)
        shocks = lfilter([1], [1, -1 + self._log_uniform(0.002, 0.3)], sizes)
        return _Group(
            seed, trending, *self._parts(seed, length, periods, trending), shocks, *shares
        )

    def _member(self, group: _Group, periods: tuple[int, ...], longest_lag: int) -> np.ndarray:
        random, length = self.random, len(group.base)
        if group.trending and group.seed % 10 == 0:
            return self._growth(length, periods)
        seed = group.seed if self._chance(0.75) else int(random.integers(2**31))
        base, season = self._parts(seed, length, periods, group.trending)
        lag = int(random.integers(longest_lag + 1))
        shared = np.pad(group.base, (lag, 0), mode="edge")[:length]
        shared = shared * (1 - 2 * self._chance(0.04))

        def blend(own: np.ndarray, common: np.ndarray, share: float) -> np.ndarray:
            loading = share**0.5 * np.exp(0.3 * random.normal())
            return (1 - share) ** 0.5 * own + loading * common

        latent = blend(base, shared, group.base_share)
        latent += blend(season, group.season, group.season_share)
        latent += group.shocks * np.exp(0.3 * random.normal())
        self.choices = np.random.default_rng([seed, 2])
        values = self._observe(latent, group.trending)
        self.choices = self.random
        return values
