"""What a fitted model learned, and how well it forecasts."""

from collections.abc import Sequence
from typing import Any

import torch

from koss_plugins.adapters.standalone import History, open_fitted
from koss_plugins.insight import koss, timepro
from koss_plugins.insight.diagnosis import diagnose
from koss_plugins.insight.tables import Insight, known_series
from koss_plugins.networks import KOSSNetwork


@torch.no_grad()
def describe(
    model: Any,
    data: Any = None,
    *,
    name: str | None = None,
    series: Sequence[Any] | None = None,
    held_out: int | None = None,
    **covariates: Any,
) -> Insight:
    """Look inside a fitted model, and judge its forecasts.

    KOSS gives the tables "filter" and "spectrum". TimePro gives "correlation" and "lag_weights",
    each also "_over_time". Both give "skill" and "diagnosis".

    Args:
        model: A fitted `KOSSModel` or `TimeProModel`, or a fitted `NeuralForecast`.
        data: A long frame, or Darts series. None is what the model holds from its fit.
        name: Which of a `NeuralForecast`'s models, if it has more than one of ours.
        series: The series to report on. None is all.
        held_out: How many of the data's last steps the model was not trained on. The diagnosis
            judges forecasts there. None takes it from the fit, where that tells.
        **covariates: `static_df`, or `past_covariates` and `future_covariates`.
    """
    fitted = open_fitted(model, name)
    histories: list[History] = fitted.histories(data, **covariates)
    names = [each for history in histories for each in history.names]
    chosen = known_series(series, names)
    histories = [history for history in histories if chosen.intersection(history.names)]
    histories[0].model.check_is_current()
    is_koss = isinstance(histories[0].model.network, KOSSNetwork)
    tables = (koss if is_koss else timepro).tables(histories, chosen)
    held_out = fitted.held_out if held_out is None else held_out
    return Insight(tables | diagnose(histories, fitted, held_out))
