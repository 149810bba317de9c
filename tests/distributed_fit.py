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


def summary(network, error):
    weights = [float(x.double().sum()) for x in network.state_dict().values()]
    return {"weights": weights, "first_window": network.first_window, "error": float(error)}


class FirstWindow(Callback):
    def on_train_start(self, trainer, module):
        def record(network, inputs):
            network.first_window = float(inputs[0].values.sum())
            hook.remove()

        hook = module.network.register_forward_pre_hook(record)


def through_neuralforecast(cls):
    frame = in_neuralforecast.panel(series=4)
    fitted = in_neuralforecast.fit(frame.query("ds < 240"), cls, callbacks=[FirstWindow()], **DDP)
    alone = in_neuralforecast.model(cls, **{"n_series": 4} if cls.MULTIVARIATE else {}, max_steps=0)
    alone.load_state_dict(fitted.models[0].state_dict())
    result = NeuralForecast([alone], freq=1).cross_validation(frame, n_windows=50)
    return summary(fitted.models[0].network, in_neuralforecast.mae(result))


def through_darts(cls):
    series = in_darts.waves()
    fitted = in_darts.model(cls, DDP | {"callbacks": [FirstWindow()]}).fit(series[:240])
    fitted.trainer_params |= {"strategy": "auto", "devices": 1}
    return summary(fitted.model.network, in_darts.mae(in_darts.backtest(fitted, series), series))


if __name__ == "__main__":
    found = {cls.__name__: through_neuralforecast(cls) for cls in (KOSS, TimePro)}
    found |= {cls.__name__: through_darts(cls) for cls in (KOSSModel, TimeProModel)}
    Path(sys.argv[1], f"{os.environ['LOCAL_RANK']}.json").write_text(json.dumps(found))
