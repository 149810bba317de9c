"""Long horizons, tuned on validation, beside the published figures.

python -m benchmarks.horizons --data FOLDER
"""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

import koss_plugins
from benchmarks.accuracy import run
from benchmarks.measure import markdown
from benchmarks.results import options_parser
from koss_plugins.networks.filtering import LONGEST_HISTORY

HORIZONS = (96, 192, 336, 720)
# Mean MSE over those: of Ma et al.'s TimePro at lookback 96, and of DUET (Qiu et al.) at its best.
PUBLISHED = {
    "ETTh1": (0.438, 0.398),
    "ETTh2": (0.377, 0.334),
    "ETTm1": (0.391, 0.338),
    "weather": (0.251, 0.218),
}
# KOSS scans each window by itself. These share no factor with a period, so every phase is scored.
_KOSS_STRIDES = {"ETTh1": 13, "ETTh2": 13, "ETTm1": 53, "weather": 149}
_TUNING_HORIZON, _TUNING_STRIDE = 336, 11


class Setting(NamedTuple):
    """Steps, batch and rate are multiples of the model's defaults for eight series."""

    name: str
    lookback: int
    steps: float = 0.25
    batch: int = 1
    rate: float = 1
    spectral_loss: float = 0.5

    @property
    def model(self) -> str:
        recipe = getattr(koss_plugins, self.name).config_class.recipe
        arguments = f"max_steps={round(recipe.max_steps * self.steps)}"
        arguments += f", spectral_loss={self.spectral_loss}"
        if self.batch != 1:
            arguments += f", windows_batch_size={recipe.windows_per_step(series=8) * self.batch}"
        if self.rate != 1:
            arguments += f", learning_rate={recipe.learning_rate * self.rate:g}"
        return f"{self.name}({arguments})"


CHOICES = {"steps": (0.1, 0.25, 1), "batch": (1, 4), "rate": (1, 0.4), "spectral_loss": (0.5, 1.0)}


def tuned(
    options: argparse.Namespace, dataset: str, horizon: int, starts: Sequence[Setting]
) -> Setting:
    """The best of `starts` by validation MSE, and then the best of each of `CHOICES` in turn."""

    def error(setting: Setting) -> float:
        task = f"{dataset}:{setting.lookback}:{horizon}:{_TUNING_STRIDE}"
        return run(options, [setting.model], [task], splits="validation")["validation_mse"].mean()

    best = min(starts, key=error)
    for name, values in CHOICES.items():
        best = min((best._replace(**{name: value}) for value in values), key=error)
    return best


def row(
    options: argparse.Namespace,
    dataset: str,
    model: str,
    lookback: int,
    stride: int,
    published: float,
) -> list[object]:
    tasks = [f"{dataset}:{lookback}:{horizon}:{stride}" for horizon in HORIZONS]
    found = run(options, [model], tasks, splits="test")
    each = " / ".join(f"{x:.3f}" for x in found.groupby("task", sort=False)["test_mse"].mean())
    means = "{:.3f} / {:.3f}".format(*found[["test_mse", "test_mae"]].mean())
    return [dataset, lookback, f"`{model}`", each, means, published]


def main() -> None:
    parser = options_parser(__doc__, "accuracy")
    parser.add_argument("--datasets", nargs="+", default=list(PUBLISHED), choices=PUBLISHED)
    parser.add_argument("--models", nargs="+", default=["KOSS", "TimePro"])
    options = parser.parse_args()
    long = [Setting("TimePro", lookback) for lookback in (336, 720)]
    rows = [["Data", "Lookback", "Chosen", "MSE by horizon", "Mean MSE / MAE", "Published MSE"]]
    for contest, starts in enumerate(([Setting("TimePro", 96)], long)):
        for dataset in options.datasets:
            published = PUBLISHED[dataset][contest]
            if "TimePro" in options.models:
                setting = tuned(options, dataset, _TUNING_HORIZON, starts)
                rows.append(row(options, dataset, setting.model, setting.lookback, 1, published))
            if "KOSS" in options.models:  # at its defaults
                lookback, stride = (96, LONGEST_HISTORY)[contest], _KOSS_STRIDES[dataset]
                rows.append(row(options, dataset, "KOSS", lookback, stride, published))
    print(f"\n{markdown(rows)}")


if __name__ == "__main__":
    main()
