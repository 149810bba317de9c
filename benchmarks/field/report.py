"""The tables of the field suite."""

import numpy as np
import pandas as pd

from benchmarks.measure import show

FIGURES = {"sql": "SQL", "mase": "MASE", "coverage": "80% coverage", "seconds": "CPU seconds"}


def by_task(rows: pd.DataFrame, reference: str) -> pd.DataFrame:
    """Means over the seeds, and the ratio of each SQL to that of the model `reference`."""
    means = rows.groupby(["role", "task", "model"], sort=False)[list(FIGURES)].mean().reset_index()
    theirs = means[means["model"] == reference].set_index("task")["sql"]
    return means.assign(ratio=means["sql"] / means["task"].map(theirs))


def summarise(tasks: pd.DataFrame) -> pd.DataFrame:
    def summary(rows: pd.DataFrame) -> pd.Series:
        worst = rows.loc[rows["ratio"].idxmax()]
        figures = {
            "SQL ratio": f"{np.exp(np.log(rows['ratio']).mean()):.3f}",
            "worst task": f"{worst['ratio']:.2f}, {worst['task']}",
            "mean miss of 80%": f"{(rows['coverage'] - 0.8).abs().mean():.3f}",
            "least coverage": f"{rows['coverage'].min():.2f}",
            "CPU seconds": f"{rows['seconds'].sum():.1f}",
        }
        return pd.Series(figures)

    groups = tasks.sort_values("role", ascending=False, kind="stable")
    return groups.groupby(["role", "model"], sort=False).apply(summary, include_groups=False)


def report(rows: pd.DataFrame, reference: str) -> None:
    tasks = by_task(rows, reference)
    for figure, title in (FIGURES | {"ratio": f"SQL over that of {reference}"}).items():
        print(f"\n{title}")
        table = tasks.pivot_table(figure, "task", "model", sort=False)
        show(table.map(("{:.2f}" if figure == "seconds" else "{:.3f}").format))
    print(f"Geometric mean of SQL over that of {reference}, and total time")
    show(summarise(tasks))
