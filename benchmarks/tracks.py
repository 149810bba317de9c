"""Aircraft tracks: simulated radar plots, and real ADS-B positions. Metres and seconds."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

WARM_UP = 24  # plots of each track that are history only
_PLOTS, _MISSING_IN_A_ROW = 100, 5
_EARTH_RADIUS = 6_371_000


class Track(NamedTuple):
    dt: np.ndarray
    """(plots,): the time since the plot before."""
    measured: np.ndarray
    """(plots, 2)"""
    true: np.ndarray


def simulate(count: int, dropout: bool, random: np.random.Generator) -> list[Track]:
    """Straight legs and turns of 1 to 3 degrees a second, at 100 to 250 m/s, seen every 4 to 12 s.

    The noise is 30 dB below the movement between two plots. With `dropout`, each track loses five
    plots in a row.
    """
    tracks = []
    for _ in range(count):
        times = np.cumsum(random.uniform(4, 12, _PLOTS))
        seconds = np.arange(int(times[-1]) + 2)
        rates = np.radians(random.uniform(1, 3, 40)) * random.choice([-1, 0, 0, 1], 40)
        turn = np.repeat(rates, random.integers(40, 121, 40))[: len(seconds)]
        velocity = random.uniform(100, 250) * np.exp(1j * (random.uniform(0, 7) + turn.cumsum()))
        position = np.interp(times, seconds, velocity.cumsum())
        true = np.column_stack([position.real, position.imag])
        noise = np.sqrt(np.mean(np.diff(true, axis=0) ** 2)) * 10 ** (-30 / 20)
        measured = true + random.normal(0, noise, true.shape)
        kept = np.ones(_PLOTS, bool)
        lost = random.integers(WARM_UP, _PLOTS - 2 * _MISSING_IN_A_ROW)
        kept[lost : lost + _MISSING_IN_A_ROW * dropout] = False
        tracks.append(Track(np.diff(times[kept], prepend=0), measured[kept], true[kept]))
    return tracks


def read_flights(folder: Path) -> list[Track]:
    """`adsb_calfire`, in order of time. A reported position stands in for the true one."""
    table = pd.read_json(next(folder.glob("adsb_calfire.json*")), convert_dates=False)
    table = table.dropna(subset=["latitude", "longitude"]).sort_values("timestamp")
    tracks = []
    for _, flight in table.groupby("flight_id", sort=False):
        flight = flight.drop_duplicates("timestamp")
        if len(flight) > WARM_UP + 1:
            north, east = np.radians(flight[["latitude", "longitude"]].to_numpy()).T
            metres = _EARTH_RADIUS * np.column_stack([east * np.cos(north.mean()), north])
            metres -= metres[0]
            seconds = flight["timestamp"].to_numpy() / 1000
            tracks.append(Track(np.diff(seconds, prepend=seconds[0] - 1), metres, metres))
    return tracks
