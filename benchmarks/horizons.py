"""Long horizons, tuned on validation, beside the published figures.

python -m benchmarks.horizons --data FOLDER
"""

import argparse
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import koss_plugins
from benchmarks.accuracy import run
from benchmarks.measure import markdown
from benchmarks.results import options_parser

HORIZONS = (96, 192, 336, 720)
# Mean MSE over those: of Ma et al.'s TimePro at lookback 96, and of DUET (Qiu et al.) at its best.
PUBLISHED = {
    "ETTh1": (0.438, 0.398),
    "ETTh2": (0.377, 0.334),
    "ETTm1": (0.391, 0.338),
    "weather": (0.251, 0.218),
}
KOSS_AS_PUBLISHED = 0.471  # on ETTh1 at horizon 720
_TUNING_HORIZON, _TUNING_STRIDE = 336, 11


class Setting(NamedTuple):
    name: str
    lookback: int
    share_of_steps: float = 0.25
    spectral_loss: float = 0.5

    @property
    def model(self) -> str:
        steps = getattr(koss_plugins, self.name).config_class.recipe.max_steps * self.share_of_steps
        return f"{self.name}(max_steps={round(steps)}, spectral_loss={self.spectral_loss})"


def tuned(
    options: argparse.Namespace, dataset: str, horizon: int, starts: Sequence[Setting]
) -> Setting:
    """The best of `starts` by validation MSE, then its best length of training, then its loss."""

    def error(setting: Setting) -> float:
        task = f"{dataset}:{setting.lookback}:{horizon}:{_TUNING_STRIDE}"
        return run(options, [setting.model], [task], splits="validation")["validation_mse"].mean()

    best = min(starts, key=error)
    best = min((best._replace(share_of_steps=share) for share in (0.1, 0.25, 1)), key=error)
    return min((best._replace(spectral_loss=share) for share in (0.5, 1.0)), key=error)


def row(
    options: argparse.Namespace,
    dataset: str,
    setting: Setting,
    horizons: Sequence[int],
    published: float,
) -> list[object]:
    tasks = [f"{dataset}:{setting.lookback}:{horizon}" for horizon in horizons]
    found = run(options, [setting.model], tasks, splits="test")
    each = " / ".join(f"{x:.3f}" for x in found.groupby("task", sort=False)["test_mse"].mean())
    means = "{:.3f} / {:.3f}".format(*found[["test_mse", "test_mae"]].mean())
    return [dataset, setting.lookback, f"`{setting.model}`", each, means, published]


def main() -> None:
    parser = options_parser(__doc__, "accuracy")
    parser.add_argument("--datasets", nargs="+", default=list(PUBLISHED), choices=PUBLISHED)
    options = parser.parse_args()
    long = list(itertools.starmap(Setting, itertools.product(("KOSS", "TimePro"), (336, 720))))
    rows = [["Data", "Lookback", "Chosen", "MSE by horizon", "Mean MSE / MAE", "Published MSE"]]
    for contest, starts in enumerate(([Setting("TimePro", 96)], long)):
        for dataset in options.datasets:
            setting = tuned(options, dataset, _TUNING_HORIZON, starts)
            rows.append(row(options, dataset, setting, HORIZONS, PUBLISHED[dataset][contest]))
    if "ETTh1" in options.datasets:
        setting = tuned(options, "ETTh1", 720, [start for start in long if start.name == "KOSS"])
        rows.append(row(options, "ETTh1", setting, [720], KOSS_AS_PUBLISHED))
    print(f"\n{markdown(rows)}")


if __name__ == "__main__":
    main()
