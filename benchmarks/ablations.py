"""What each part of KOSS's forecaster is worth, on the development tasks of the field suite.

    python -m benchmarks.ablations --data FOLDER

Each variant starts from the shipped weights, makes up for its loss on the same made-up series, and
forecasts without training on the task.
"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import koss_plugins
from benchmarks.field import neural
from benchmarks.field.running import measure
from benchmarks.field.tasks import field_folder, read_tasks
from benchmarks.measure import show
from benchmarks.models import silence_hosts
from benchmarks.results import Row, collect, options_parser
from benchmarks.variants import VARIANTS
from koss_plugins.networks import KOSSConfig
from koss_plugins.networks.forecaster import Forecaster
from koss_plugins.networks.pretrained import pretrained_weights
from koss_plugins.training.pretraining import KOSS_STAGES, pretrain

DAMAGES = ("clean", "spikes")


def variant_of(name: str, **sizes: int) -> Forecaster:
    forecaster = KOSSConfig().forecaster(**sizes)
    VARIANTS[name](forecaster)
    return forecaster


def main() -> None:
    parser = options_parser(__doc__, "ablations")
    usual = [name for name in VARIANTS if name != "Mamba"]
    parser.add_argument("--variants", nargs="+", default=usual, choices=usual)
    parser.add_argument("--steps", type=int, default=600, help="of further pretraining")
    options = parser.parse_args()
    folder = field_folder(options.data)
    tasks = [task for task in read_tasks(folder).values() if task.role == "development"]

    def score(variant: str, steps: int, seed: int) -> Row:
        stage, start = KOSS_STAGES[-1]._replace(steps=steps), pretrained_weights("KOSS")
        forecaster: Any = pretrain(partial(variant_of, variant), [stage], seed, start)
        forecast = partial(neural.ours, "KOSS", seed=seed, forecaster=forecaster, max_steps=0)
        return {
            damage: np.exp(
                np.mean([np.log(measure(forecast, {}, folder, t, damage)["sql"]) for t in tasks])
            )
            for damage in DAMAGES
        }

    silence_hosts()
    variants = dict.fromkeys(["whole", *options.variants])
    keys = [
        {"variant": v, "steps": options.steps, "seed": s} for s in options.seeds for v in variants
    ]
    sources = [variant_of, measure, neural.ours, koss_plugins, repr(tasks)]
    rows: pd.DataFrame = collect(options, keys, score, lambda **_: sources)
    losses = rows.groupby("variant", sort=False)[list(DAMAGES)].mean()
    show((losses / losses["clean"]["whole"]).map("{:.3f}".format))


if __name__ == "__main__":
    main()
