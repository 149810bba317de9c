"""Long horizons, at the defaults, beside the published figures.

python -m benchmarks.horizons --data FOLDER
"""

import argparse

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
# Each window is scanned by itself. These share no factor with a period, so every phase is scored.
_STRIDES = {"ETTh1": 13, "ETTh2": 13, "ETTm1": 53, "weather": 149}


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
    rows = [["Data", "Lookback", "Model", "MSE by horizon", "Mean MSE / MAE", "Published MSE"]]
    for contest, lookback in enumerate((96, LONGEST_HISTORY)):
        for dataset in options.datasets:
            stride, published = _STRIDES[dataset], PUBLISHED[dataset][contest]
            rows += [row(options, dataset, x, lookback, stride, published) for x in options.models]
    print(f"\n{markdown(rows)}")


if __name__ == "__main__":
    main()
