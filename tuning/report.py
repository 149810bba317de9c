"""Showing a search: its progress, its table and its plot."""

import math
from typing import TYPE_CHECKING, Any

import pandas as pd
from ray import tune
from tqdm.auto import tqdm

from koss_plugins._figures import literal, new_figure
from koss_plugins.tuning.staging import StagedSampler

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ProgressBar(tune.Callback):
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
        self.bar.close()


def trial_table(results: tune.ResultGrid, sampler: StagedSampler) -> pd.DataFrame:
    """In the order of the plan. Only a trial that finished has a score."""
    rows = []
    for result in results:
        config, metrics = result.config or {}, result.metrics or {}
        # A later stage keeps an earlier one's values, so the last match is the trial's own.
        matches = (n for n, point in enumerate(sampler.plan) if point.items() <= config.items())
        number = max(matches, default=0)
        score = metrics.get("final_loss", math.inf)
        failure = str(result.error or metrics.get("failure", ""))
        rows.append(
            {
                "trial": number,
                "stage": ", ".join(sampler.stages[sampler.stage_of[number]]) or "baseline",
                "status": "failed" if failure else "finished" if score < math.inf else "stopped",
                "score": score if score < math.inf else math.nan,
                "seconds": metrics.get("time_total_s"),
                **{name: config.get(name) for name in sampler.baseline},
                "failure": failure,
            }
        )
    return pd.DataFrame(rows).sort_values("trial", ignore_index=True)


def _label(value: Any) -> str:
    is_long = isinstance(value, tuple) and len(value) > 5
    return f"{len(value)} lags" if is_long else literal(value)


def plot_stages(trials: pd.DataFrame) -> "Figure":
    searched = trials["stage"][trials["stage"] != "baseline"].unique()
    panels = [(stage, name) for stage in searched for name in stage.split(", ")]
    figure = new_figure(max(1, len(panels)) * 3.2, 3.4)
    grid = figure.subplots(1, max(1, len(panels)), sharey=True, squeeze=False)[0]
    for axes, (stage, name) in zip(grid, panels, strict=False):
        rows = trials[trials["stage"] == stage]
        earlier = trials[trials["trial"] < rows["trial"].min()]
        start = earlier.nsmallest(1, "score")
        continuous = pd.api.types.is_float_dtype(trials[name]) and trials[name].min() > 0
        groups = {
            "start of the stage": (start, "k*"),
            "finished": (rows.dropna(subset="score"), "o"),
        }
        for label, (group, style) in groups.items():
            x = group[name] if continuous else group[name].map(_label)
            axes.plot(x, group["score"], style, label=label, markersize=8)
        ended = rows[name][rows["score"].isna()]
        x, top = ended if continuous else ended.map(_label), axes.get_xaxis_transform()
        axes.plot(x, [0.97] * len(x), "rx", transform=top, label="stopped or failed")
        axes.set(xlabel=name, title=f"Stage {list(searched).index(stage) + 1}")
        if continuous:
            axes.set_xscale("log")
        axes.tick_params("x", which="both", labelrotation=45)
    grid[0].set_ylabel("Validation score")
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
