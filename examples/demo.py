"""Forecast the last year of the airline passengers series, which NeuralForecast ships.

python examples/demo.py [plot.png]
"""

import logging
import re
import sys
import warnings
from pathlib import Path

from matplotlib.figure import Figure
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import MQLoss
from neuralforecast.utils import AirPassengersDF

from koss_plugins import KOSS

# docs/quiet.md explains these settings.
logging.disable(logging.INFO)
warnings.filterwarnings("ignore", module="pytorch_lightning")
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
LEVELS = (80, 95)


def first_table(markdown: str) -> str:
    """With its columns lined up, and without emphasis or the targets of links."""
    table = re.findall(r"(?:^\|.*\n)+", markdown, re.MULTILINE)[0]
    header, _, *body = re.sub(r"[*`]|\[|\]\(.*?\)", "", table).splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in (header, *body)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths, strict=True)) for row in rows)
    return "\n".join("  " + line.rstrip() for line in lines)


history, held_out = AirPassengersDF[:-12], AirPassengersDF[-12:]
model = KOSS(h=12, loss=MQLoss(level=list(LEVELS)), **QUIET)
forecaster = NeuralForecast(models=[model], freq="ME")
forecaster.fit(history)
forecast = forecaster.predict()

actual = held_out["y"].to_numpy()
print("Airline passengers in 1960, forecast from 1949 to 1959. Mean absolute error, in thousands:")
for name, values in {"KOSS": forecast["KOSS-median"], "Seasonal naive": history["y"][-12:]}.items():
    print(f"  {name:<15}{abs(values - actual).mean():5.1f}")

figure = Figure(figsize=(9, 3.6), layout="constrained")
axes = figure.subplots()
axes.plot(history["ds"][-36:], history["y"][-36:], "k", linewidth=1.2, label="History")
axes.plot(forecast["ds"], forecast["KOSS-median"], "C0", linewidth=2, label="KOSS's forecast")
for level, opacity in zip(LEVELS, (0.3, 0.15), strict=True):
    low, high = forecast[f"KOSS-lo-{level}"], forecast[f"KOSS-hi-{level}"]
    axes.fill_between(
        forecast["ds"], low, high, color="C0", alpha=opacity, lw=0, label=f"{level}% interval"
    )
    inside = (low <= actual) & (actual <= high)
    print(f"KOSS's {level}% interval holds {inside.sum()} of the {len(inside)} months.")
axes.plot(held_out["ds"], actual, "k.", label="What happened")
axes.set(title="Monthly airline passengers (Box and Jenkins)", ylabel="Thousands")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(loc="upper left", frameon=False)
path = sys.argv[1] if len(sys.argv) > 1 else "demo.png"
figure.savefig(path, dpi=100)
print(f"Saved {path}")

print("\nError against time on business, retail and energy data (docs/benchmarks.md):")
print(first_table((Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")))
