"""Showing a search: its progress, its table and its plot."""

import math
from typing import TYPE_CHECKING, Any

import pandas as pd
from ray import tune
from tqdm.auto import tqdm

from koss_plugins._figures import literal, new_figure
from koss_plugins.tuning.staging import StagedPlan

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ProgressBar(tune.Callback):
    """A callback of Ray's that counts the trials that have ended.

    Args:
        total: The most that the search may run.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.bar: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {"total": self.total, "bar": None}

    def on_step_end(self, iteration: int, trials: list[Any], **_: Any) -> None:
        if self.bar is None:
            self.bar = tqdm(total=self.total, desc="Tuning", unit="trial")
        ended = [trial for trial in trials if trial.is_finished()]
        if len(ended) > self.bar.n:
            best = min(trial.last_result.get("final_loss", math.inf) for trial in ended)
            self.bar.set_postfix(best=best, refresh=False)
            self.bar.update(len(ended) - self.bar.n)

    def on_experiment_end(self, trials: list[Any], **_: Any) -> None:
        self.on_step_end(0, trials)
        self.bar.total = self.bar.n  # a search may need fewer trials than it has
        self.bar.close()


def trial_table(plan: StagedPlan) -> pd.DataFrame:
    """A row for each trial that has ended, with the columns that `Tuned` describes.

    Args:
        plan: That of a search which has run.
    """
    rows = [
        {
            "trial": number,
            "stage": trial.stage,
            "status": "finished"
            if trial.loss < math.inf
            else "failed"
            if trial.failure
            else "stopped",
            "start": plan.trials.index(trial.start or trial),
            "loss": trial.loss,
            "noise": plan.noise(trial),
            "score": plan.score(trial),
            "seconds": trial.seconds,
            "failure": trial.failure,
        }
        for number, trial in enumerate(plan.trials)
    ]
    table = pd.DataFrame(rows).replace(math.inf, math.nan)
    for name in plan.trials[0].config:
        values = [trial.config[name] for trial in plan.trials]
        kind = object if None in values else None  # or None would turn whole numbers into floats
        table.insert(len(table.columns) - 1, name, pd.Series(values, dtype=kind))
    return table[[trial.has_ended for trial in plan.trials]]


def _label(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    is_long = isinstance(value, tuple) and len(value) > 5
    return f"{len(value)} lags" if is_long else literal(value)


def plot_stages(trials: pd.DataFrame) -> "Figure":
    """A panel for each stage, with each trial's loss and noise beside the loss to beat.

    Args:
        trials: A `trial_table`.
    """
    searched = trials[1:].groupby("stage", sort=False)
    figure = new_figure(max(1, len(searched)) * 2.4, 3.6)
    grid = figure.subplots(1, max(1, len(searched)), sharey=True, squeeze=False)[0]
    for axes, (name, rows) in zip(grid, searched, strict=False):
        starts = trials.loc[rows["start"].unique()]
        axes.plot(starts[name].map(_label), starts["loss"], "k*", ms=10, label="to beat")
        tried = rows[name].map(_label)
        axes.errorbar(tried, rows["loss"], rows["noise"], fmt="o", label="trial and its noise")
        ended, top = tried[rows["loss"].isna()], axes.get_xaxis_transform()
        axes.plot(ended, [0.97] * len(ended), "rx", transform=top, label="stopped or failed")
        axes.set_xlabel(name)
        axes.margins(x=0.25)
    grid[0].set_ylabel("Validation loss")
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
