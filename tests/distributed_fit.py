"""Fits each class under DDP. Lightning starts the second process by running this again."""

import json
import os
import sys
from pathlib import Path

from neuralforecast import NeuralForecast
from pytorch_lightning.callbacks import Callback

from koss_plugins import KOSS, KOSSModel, TimePro, TimeProModel
from tests.darts import helpers as in_darts
from tests.neuralforecast import helpers as in_neuralforecast

DDP = {"strategy": "ddp", "devices": 2}


def summary(network, error, learning_error):
    weights = [float(x.double().sum()) for x in network.state_dict().values()]
    errors = {"error": float(error), "learning_error": float(learning_error)}
    return {"weights": weights, "first_window": network.first_window} | errors


class FirstWindow(Callback):
    def on_train_start(self, trainer, module):
        def record(network, inputs):
            network.first_window = float(inputs[0].values.sum())
            hook.remove()

        hook = module.network.register_forward_pre_hook(record)


def through_neuralforecast(cls):
    def fit(frame, **settings):
        train, callbacks = frame.query("ds < 240"), [FirstWindow()]
        fitted = in_neuralforecast.fit(train, cls, callbacks=callbacks, **DDP | settings).models[0]
        width = {"n_series": 4} if cls.MULTIVARIATE else {}
        alone = in_neuralforecast.model(cls, **settings | width | {"max_steps": 0})
        alone.load_state_dict(fitted.state_dict())
        result = NeuralForecast([alone], freq=1).cross_validation(frame, n_windows=50)
        return fitted.network, in_neuralforecast.mae(result)

    _, learning_error = fit(in_neuralforecast.rectified_panel(4), **in_neuralforecast.LEARNING)
    return summary(*fit(in_neuralforecast.panel(series=4)), learning_error)


def through_darts(cls):
    def fit(series, future=None, **settings):
        fitted = in_darts.model(cls, DDP | {"callbacks": [FirstWindow()]}, **settings)
        fitted.fit(series[:-60], future_covariates=future)
        fitted.trainer_params |= {"strategy": "auto", "devices": 1}
        return fitted

    series, (y, x) = in_darts.waves(), in_darts.rectified_series()
    fitted, learner = fit(series), fit(y, x, **in_darts.LEARNING)
    error = in_darts.mae(in_darts.backtest(fitted, series), series)
    return summary(fitted.model.network, error, in_darts.learning_error(learner, y, x))


if __name__ == "__main__":
    found = {cls.__name__: through_neuralforecast(cls) for cls in (KOSS, TimePro)}
    found |= {cls.__name__: through_darts(cls) for cls in (KOSSModel, TimeProModel)}
    Path(sys.argv[1], f"{os.environ['LOCAL_RANK']}.json").write_text(json.dumps(found))
