"""Made-up series to pretrain on. No real data has gone into them."""

import math
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter
from scipy.special import expit


class Calendar(NamedTuple):
    periods: tuple[int, ...]
    lengths: tuple[int, int]
    horizon: int
    trending: float
    """The share of series that are mostly trend, as in economics."""
    frequency: float
    """How often it is drawn."""


CALENDARS = (
    Calendar((), (12, 70), 10, 0.8, 1.2),
    Calendar((), (60, 600), 48, 0.5, 1.2),
    Calendar((4,), (20, 140), 12, 0.8, 0.9),
    Calendar((12,), (24, 150), 18, 0.55, 1.6),
    Calendar((12,), (120, 500), 24, 0.7, 1.0),
    Calendar((52,), (80, 600), 26, 0.3, 1.3),
    Calendar((7,), (20, 400), 42, 0.2, 1.3),
    Calendar((7, 365), (420, 1500), 56, 0.04, 1.1),
    Calendar((24,), (60, 800), 96, 0.03, 0.6),
    Calendar((24, 168), (250, 1500), 96, 0.02, 1.5),
    Calendar((48, 336), (500, 2000), 96, 0.02, 0.4),
    Calendar((96,), (200, 1200), 192, 0.02, 0.4),
    Calendar((288,), (500, 2000), 288, 0.02, 0.4),
)


class Sample(NamedTuple):
    """Arrays are (series, time)."""

    values: np.ndarray
    mask: np.ndarray
    is_spike: np.ndarray
    periods: tuple[int, ...]
    horizon: int
    dt: np.ndarray | None = None
    series: int = 1
    """In each panel. Its rows follow each other."""
    delay: np.ndarray | None = None
    """How late each row starts."""


class Generator:
    """Draws series as a sum of parts, and then bends, counts and damages them."""

    def __init__(self, seed: int) -> None:
        self.random = self.choices = np.random.default_rng(seed)
        """Noise comes from the first, and what kind of series it is from the second."""

    def _setting(self) -> tuple[Calendar, tuple[int, ...], int, int]:
        """A calendar, with the periods, length and horizon of one sample."""
        random, odds = self.random, np.array([calendar.frequency for calendar in CALENDARS])
        calendar = CALENDARS[random.choice(len(odds), p=odds / odds.sum())]
        periods, length = calendar.periods, round(self._log_uniform(*calendar.lengths))
        if periods and self._chance(0.15):  # periods off the calendar
            first = max(2, round(periods[0] * self._log_uniform(0.4, 1.6)))
            periods = (first, first * int(random.integers(2, 12)))[: len(periods)]
        horizon = calendar.horizon * (6 if length > 300 and self._chance(0.08) else 1)
        return calendar, periods, length, horizon

    def sample(self, steps: int) -> Sample:
        """Series of one calendar and length, with about so many steps in all."""
        random, (calendar, periods, length, horizon) = self.random, self._setting()
        strides = np.ones((max(4, steps // length), length), int)
        is_irregular = not periods and self._chance(0.15)
        if is_irregular:
            strides = 1 + random.negative_binomial(2, 0.35, strides.shape)
        rows = [
            self._damage(self._series(kept[-1] + 1, periods, self._chance(calendar.trending))[kept])
            for kept in strides.cumsum(1) - 1
        ]
        values, mask, is_spike = map(np.stack, zip(*rows, strict=True))
        dt = strides / np.median(strides) if is_irregular else None
        return Sample(values, mask, is_spike, () if self._chance(0.02) else periods, horizon, dt)

    def _chance(self, probability: float) -> bool:
        return self.choices.random() < probability

    def _log_uniform(self, low: float, high: float) -> float:
        return low * (high / low) ** self.choices.random()

    def _noise(self, length: int) -> np.ndarray:
        return self.random.standard_normal(length)

    def _autoregression(self, length: int, memory: float) -> np.ndarray:
        """Stationary, with unit variance."""
        pole, shocks = math.exp(-1 / memory), self._noise(length)
        shocks[1:] *= math.sqrt(1 - pole**2)
        return lfilter([1], [1, -pole], shocks)

    def _runs(self, length: int, rate: float, duration: float) -> np.ndarray:
        """Where stretches of about that duration lie, which start at that rate."""
        inside = np.zeros(length, bool)
        for start in self.random.integers(length, size=self.random.poisson(rate * length)):
            inside[start : start + self.random.geometric(1 / max(duration, 1))] = True
        return inside

    def _series(self, length: int, periods: tuple[int, ...], trending: bool) -> np.ndarray:
        if trending and self._chance(0.11):
            return self._growth(length, periods)
        base, unit = self._dynamics(length, periods[0] if periods else 1, trending)
        return self._observe(self._with_seasons(base, unit, periods, trending), trending)

    def _dynamics(self, length: int, cycle: int, trending: bool) -> tuple[np.ndarray, float]:
        """All that isn't seasonal, and the size of its changes over a short time."""
        chance, between = self._chance, self._log_uniform
        volatility = np.ones(length)
        if chance(0.45):
            volatility = np.exp(between(0.15, 0.8) * self._autoregression(length, between(3, 200)))
        tails = between(0.2, 0.7) * chance(0.55)

        def shocks() -> np.ndarray:
            return volatility * self._noise(length) * np.exp(tails * self._noise(length))

        noise = between(0.02, 1) if chance(0.55) else 1.0
        walk = between(0.08, 1.5) if trending else between(0.004, 1) / max(cycle / 8, 1) ** 0.5
        walk *= chance(0.8 if trending else 0.5)
        total, unit = walk * shocks(), noise + walk
        if chance(0.3):  # changes that persist
            total = lfilter([1], [1, -self.random.uniform(-0.2, 0.8)], total)
        total = total.cumsum() + noise * shocks()
        for _ in range(self.random.integers(0 if trending or chance(0.4) else 1, 3)):
            memory, size = between(1, 40 + 4 * cycle), between(0.15, 4)
            pole = math.exp(-1 / memory)
            denominator = [1, -pole]
            if chance(0.22):
                denominator = [1, -2 * pole * math.cos(2 * math.pi / between(5, 80)), pole**2]
            elif chance(0.3):
                denominator = list(np.convolve(denominator, [1, -self.random.uniform(0, 0.85)]))
            part = lfilter([1], denominator, shocks())
            total += part * size / (part.std() + 1e-9)
            unit += size / (1 + memory) ** 0.35

        per_step = 1 / cycle**0.5 if trending else 0.015 / cycle**0.25
        slope = np.zeros(length)
        if chance(0.8 if trending else 0.4):
            slope += (self.random.normal() + 0.7) * between(0.05, 3.5) * per_step
        if chance(0.55 if trending else 0.15):
            slope += between(0.06, 2.5) * per_step * self._autoregression(length, between(4, 400))
        if chance(0.2):  # the trend breaks
            breaks = self.random.random(length) < between(0.5, 3) / length
            slope += between(0.1, 1) * per_step * (breaks * self._noise(length)).cumsum()
        total += unit * slope.cumsum()
        if chance(0.25):  # shifts that last
            jumps = self.random.random(length) < between(0.001, 0.03)
            total += unit * between(2, 25) * (jumps * self._noise(length)).cumsum()
        if chance(0.15):  # and ones that pass
            passing = self._runs(length, between(0.002, 0.03), between(2, 40))
            total += unit * between(2, 15) * self.random.normal() * passing
        if chance(0.3):  # bursts that fade
            starts = self.random.random(length) < between(0.003, 0.15)
            sizes = starts * self.random.exponential(size=length) * (1 if chance(0.8) else -1)
            total += (
                unit * between(1.5, 10) * lfilter([1], [1, -0.85 * self.random.random()], sizes)
            )
        if chance(0.15):  # a cycle that the network isn't told of
            angle = np.arange(length) * 2 * math.pi / between(3, 800) + self.random.uniform(0, 7)
            total += unit * between(0.3, 4) * np.cos(angle)
        return total, unit

    def _profile(self, period: int) -> np.ndarray:
        """One cycle, standardised."""
        harmonics = np.arange(period // 2 + 1)
        decay = self.random.uniform(0, 1.5) if period <= 12 else self.random.uniform(0.6, 2.6)
        spectrum = self._noise(len(harmonics)) + 1j * self._noise(len(harmonics))
        profile = np.fft.irfft(spectrum * (harmonics > 0) / harmonics.clip(1) ** decay, period)
        profile /= profile.std() + 1e-9
        if self._chance(0.3):
            profile = np.exp(profile * self.random.uniform(0.3, 1.2)) * (self._chance(0.75) - 0.5)
        elif self._chance(0.12):
            profile = np.tanh(4 * profile)
        if self._chance(0.4 if period > 24 else 0.12):  # sharp peaks
            width, size = 3 if period > 24 else 1, profile.std() * self._log_uniform(2, 12)
            count = self.random.integers(1, min(8, 2 + period // 8))
            for start in self.random.integers(period, size=count):
                profile[start : start + self.random.integers(width) + 1] += (
                    size * self.random.normal()
                )
        return (profile - profile.mean()) / (profile.std() + 1e-9)

    def _season(self, length: int, period: int) -> np.ndarray:
        """A profile whose shape, size and timing may drift."""
        chance, between, time = self._chance, self._log_uniform, np.arange(length)
        phase = time % period
        if period > 24 and chance(0.25):  # a year is no whole number of weeks
            phase = (time * (1 - self.random.uniform(0, 0.004))).round().astype(int) % period
        if period >= 12 and chance(0.25):  # it comes early or late
            delay = period * between(0.005, 0.06) * self._autoregression(length, period)
            phase = (phase + delay.round().astype(int)) % period
        season = self._profile(period)[phase]
        if chance(0.5):
            angle = between(0.02, 0.35) * self._noise(length).cumsum() / period**0.5
            season = np.cos(angle) * season + np.sin(angle) * self._profile(period)[phase]
        if chance(0.5):
            memory = period * between(0.3, 30)
            season *= np.exp(between(0.05, 0.5) * self._autoregression(length, memory))
        return season

    def _with_seasons(
        self, base: np.ndarray, unit: float, periods: tuple[int, ...], trending: bool
    ) -> np.ndarray:
        chance, between, length = self._chance, self._log_uniform, len(base)
        if not periods or chance(0.25 if trending else 0.1):
            return base
        first, time = periods[0], np.arange(length)
        season = self._season(length, first)
        if chance(0.4):  # some phases are noisier than others
            calm = np.exp(self.random.uniform(0.2, 0.8) * self._profile(first))[time % first]
            if chance(0.6):
                calm = np.exp(self.random.uniform(0.2, 0.8) * season.clip(-3, 3))
            smooth = lfilter([0.15], [1, -0.85], base - base[0]) + base[0]
            base = smooth + (base - smooth) * calm / calm.mean()
        size = unit * (between(0.15, 12) if chance(0.9) else between(12, 100))
        season *= size
        if chance(0.4):  # each phase wanders by itself
            wander = self.random.standard_normal((length // first + 1, first))
            wander = lfilter([1], [1, -self.random.uniform(0.5, 0.97)], wander, axis=0).ravel()
            season += unit * between(0.05, 0.5) * wander[:length]

        is_daily = first >= 20 and first != 52
        day = (time + self.random.integers(7 * first)) // (first if is_daily else 1)
        rest = np.zeros(length, bool)
        if len(periods) > 1 and chance(0.75):
            if is_daily and chance(0.7):
                rest = day % (periods[1] // first) < self.random.integers(1, 3)
            if not rest.any() or chance(0.4):
                base = base + unit * between(0.2, 4) * self._season(length, periods[1])
        if first >= 7 and chance(0.35):  # holidays, which may come back every year
            holidays = self._runs(day[-1] + 1, between(0.008, 0.04), between(1, 3))
            if len(periods) > 1 and not is_daily:
                holidays = np.resize(holidays[: periods[1] - chance(0.35)], len(holidays))
            rest = rest | holidays[day]
        other = size * (self.random.normal(-0.6, 0.6) + 0.4 * self._profile(first)[time % first])
        return base + season + rest * (other - self.random.random() * season)

    def _growth(self, length: int, periods: tuple[int, ...]) -> np.ndarray:
        """Waves of adoption or of an epidemic, as a running total or as its increments."""
        time, between = np.arange(length), self._log_uniform
        rate = np.zeros(length)
        for _ in range(self.random.integers(1, 4)):
            since = (time - self.random.uniform(0.1, 1.2) * length) / (length * between(0.02, 0.2))
            rate += between(0.1, 1) * expit(since) * expit(-since * between(0.05, 1))
        rate *= np.exp(between(0.03, 0.6) * self._autoregression(length, between(1, 40)))
        if periods and self._chance(0.5):
            rate *= np.exp(between(0.05, 0.4) * self._season(length, periods[0]))
        counts = self.random.poisson(between(0.5, 5000) * rate / (rate.max() + 1e-9)) * 1.0
        return counts.cumsum() if self._chance(0.75) else counts

    def _observe(self, latent: np.ndarray, trending: bool) -> np.ndarray:
        """As a plain value, a positive one, one that meets a limit, or a count."""
        random, between, length = self.random, self._log_uniform, len(latent)
        z = (latent - latent.mean()) / (latent.std() + 1e-9)
        odds = (0.35, 0.57, 0.02, 0.01, 0.05) if trending else (0.29, 0.33, 0.07, 0.06, 0.25)
        kind = np.searchsorted(np.cumsum(odds), self.choices.random())
        if kind == 0:
            far = between(3, 100) if self._chance(0.55) else between(100, 3000)
            return z + (2 * random.normal() if self._chance(0.3) else far)
        if kind == 1:
            values = np.exp((z * between(0.02, 1.0)).clip(max=6))
            return values if trending or self._chance(0.85) else random.normal(3, 3) - values
        if kind == 2:
            clouds = expit(random.uniform(0, 3) + self._autoregression(length, between(2, 40)))
            return (z + random.uniform(-0.5, 1.7)).clip(0) * clouds ** self._chance(0.6)
        if kind == 3:
            return expit(z * between(0.7, 5) + random.normal(0, 1.5))
        dispersion = between(0.5, 60)
        mean = between(0.05, 200) * np.exp((z * between(0.1, 1.1)).clip(max=5))
        counts = random.poisson(mean * random.gamma(dispersion, 1 / dispersion, length)) * 1.0
        if self._chance(0.2):  # rare orders, of any size
            counts = counts.clip(1) * (random.random(length) < between(0.01, 0.5))
        if self._chance(0.3):  # out of stock
            counts[self._runs(length, between(0.001, 0.02), between(2, 60))] = 0
        if self._chance(0.15):  # launched late
            counts[: random.integers(length * 2 // 3)] = 0
        return counts

    def _damage(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        random, between, length = self.random, self._log_uniform, len(values)
        mask, is_spike = np.ones(length, bool), np.zeros(length, bool)
        if self._chance(0.2):
            is_spike = random.random(length) < between(0.003, 0.05)
            usual = values.std() if self._chance(0.6) else np.abs(np.diff(values)).mean() * 2
            size = between(3, 10) if self._chance(0.85) else between(10, 1e5)
            signs = 1 if self._chance(0.4) else random.choice([-1, 1], length)
            values = values + is_spike * signs * usual * size * random.uniform(0.7, 1.4, length)
        if self._chance(0.15):
            duration = between(1, min(40, 1 + length / 10))
            mask = ~self._runs(length, between(0.01, 0.35) / duration, duration)
            mask[0] = True
        return values, mask, is_spike
