import functools
import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from darts.utils.onnx.inference import run_onnx_prediction
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import IQLoss

from koss_plugins import KOSS, KOSSModel
from koss_plugins.adapters.standalone import Inputs, open_fitted
from koss_plugins.deploy import Stream, export, exporting
from tests.darts import helpers as in_darts
from tests.deploy.cases import QUICK, case, darts_data, loaded
from tests.neuralforecast.helpers import fit, model, panel
from tests.signals import INPUT_SIZE, H

RUN = """
import json, sys
from pathlib import Path

for name in ("koss_plugins", "neuralforecast", "darts", "pytorch_lightning", "numba"):
    sys.modules[name] = None
import numpy as np, onnxruntime, torch

def load(path):
    extra = {"layout.json": ""}
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        extra = session.get_modelmeta().custom_metadata_map
        return lambda inputs: session.run(None, inputs)[0], extra
    if path.suffix == ".pt2":
        module = torch.export.load(path, extra_files=extra).module()
    else:
        module = torch.jit.load(path, _extra_files=extra)
    return lambda inputs: module(*map(torch.tensor, inputs.values())).numpy(), extra

found = {}
for path in Path(sys.argv[1]).glob("*.model.*"):
    window = dict(np.load(path.with_suffix("").with_suffix(".npz")))
    batch = {name: x.repeat(5, axis=0) for name, x in window.items()}
    batch["y"][:3] *= 2
    batch["y"][0, 2] = np.nan
    run, extra = load(path)
    found[path.name] = run(window).tolist(), run(batch).tolist(), json.loads(extra["layout.json"])
print(json.dumps(found))
"""
# `to_onnx` below takes TimePro through `torch.export` and ONNX, which are slow to write.
FILES = {
    "KOSS": (".onnx", QUICK),
    "TimePro": (QUICK,),
    "KOSSModel": (QUICK,),
    "TimeProModel": (".pt2",),
}


def test_each_format_matches_the_host_without_it(tmp_path):
    layouts = {}
    for name, suffixes in FILES.items():
        np.savez(tmp_path / f"{name}.npz", **case(name).inputs)
        for suffix in suffixes:
            layouts[name] = export(case(name).model, tmp_path / f"{name}.model{suffix}")
    found = json.loads(subprocess.check_output([sys.executable, "-c", RUN, tmp_path]))
    assert len(found) == 5
    for file, (one, five, stored) in found.items():
        name = file.split(".")[0]
        expected = case(name).expected
        np.testing.assert_allclose([one[0], five[4]], [expected] * 2, 0, 1e-4, err_msg=file)
        spoilt = [name.startswith("TimePro")] * 2 + [True]  # the last has no observation
        assert np.isnan(five[0]).all((1, 2)).tolist() == spoilt, file
        assert np.isfinite(five[1:]).all(), file
        assert stored == vars(layouts[name])
        assert len(stored["outputs"]) == expected.shape[-1]
    assert layouts["KOSS"].categories == {"day": ["holiday", "workday"]}


def stepper(path):
    if path.suffix != ".onnx":
        module = loaded(path)
        return lambda inputs: [x.numpy() for x in module(*map(torch.tensor, inputs.values()))]
    return functools.partial(onnxruntime.InferenceSession(path).run, ["forecast", "next_state"])


# ONNX is written through `torch.export`, and examples/deploy.py takes KOSS that way.
@pytest.mark.parametrize(
    ("name", "suffix"), [("KOSS", QUICK), ("KOSSModel", QUICK), ("TimePro", ".onnx")]
)
def test_the_step_form_matches_the_host(name, suffix, tmp_path):
    fitted, whole, expected = case(name)
    layout = export(fitted, tmp_path / f"step{suffix}", form="step")
    run, state = stepper(tmp_path / f"step{suffix}"), np.zeros((1, 3, layout.state_size))
    for t in range(INPUT_SIZE):
        spans = {"y": (t, t + 1), "past": (t, t + 1), "future": (t, t + 1 + H), "static": (None,)}
        inputs = {kind: x[..., slice(*spans[kind])] for kind, x in whole.items()}
        found, state = run(inputs | {"state": state.astype(whole["y"].dtype)})
    np.testing.assert_allclose(found[0], expected, atol=1e-4)


def test_the_step_form_carries_on_from_a_stream(tmp_path):
    forecaster, path = fit(panel(), max_steps=0), tmp_path / f"step{QUICK}"
    export(forecaster, path, form="step")
    stream, y = Stream(forecaster, series=["old", "new"]), np.full((2, 101), np.nan, "f4")
    y[0] = panel()["y"][:101]
    stream.extend(y[:, :100])
    found, _ = stepper(path)({"y": y[:, None, 100:], "state": stream.state[:, None]})
    stream.update(y[:, 100])
    assert np.isnan(found[1]).all()
    np.testing.assert_allclose(found.reshape(-1, 1), stream.forecast(), atol=1e-4)


@pytest.mark.parametrize("name", ["KOSSModel", "TimeProModel"])
def test_darts_own_onnx_export(name, tmp_path):
    fitted, _, expected = case(name)
    fitted.to_onnx(str(tmp_path / "model.onnx"), verbose=False, optimize=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    data = darts_data(fitted.training_series.dtype)
    found = run_onnx_prediction(H, session, **data, verbose=False).values().reshape(H, 3, -1)
    np.testing.assert_allclose(found[..., 0].T, expected[..., 0], atol=1e-4)


@pytest.mark.parametrize(
    ("scaler", "local"),
    [("identity", "boxcox"), ("minmax1", "robust"), ("invariant", "minmax"), ("standard", None)],
)
def test_every_scaler_is_carried_over(scaler, local):
    frame = panel().assign(y=lambda frame: frame["y"] + 5)
    forecaster = NeuralForecast([model(scaler_type=scaler)], freq=1, local_scaler_type=local)
    forecaster.fit(frame)
    y = torch.tensor(frame.query("unique_id == 1")["y"].to_numpy("f4")[-INPUT_SIZE:])
    found = open_fitted(forecaster).standalone([1])(Inputs(y[None, None]))
    np.testing.assert_allclose(found.flatten(), forecaster.predict()["forecast"][H:-H], atol=1e-4)


def test_a_shifted_output(tmp_path):
    known = in_darts.waves(seed=1)["a"]
    fitted = in_darts.model(KOSSModel, output_chunk_shift=2)
    fitted.fit(in_darts.waves()["b"][:240], future_covariates=known)
    export(fitted, tmp_path / f"model{QUICK}")
    y, future = in_darts.waves()["b"].values()[204:240, 0], known.values()[np.r_[204:240, 242:248]]
    found = loaded(tmp_path / f"model{QUICK}")(
        torch.tensor(y)[None, None], torch.tensor(future).T[None, None]
    )
    error = np.abs(found.numpy().ravel() - fitted.predict(H).values().ravel()).max()
    assert error < 1e-4


def test_exporting_leaves_the_model_as_it_was(tmp_path):
    forecaster = fit(panel())
    before = forecaster.predict()
    export(forecaster, tmp_path / f"model{QUICK}")
    assert forecaster.predict().equals(before)
    assert all(
        weight.requires_grad for weight in forecaster.models[0].network.forecaster.parameters()
    )


def test_a_file_that_disagrees_with_the_model_is_not_kept(tmp_path, monkeypatch):
    def faulty(module, path, layout):
        path.touch()
        return lambda y: module(y) * y.std(-1)[..., None, None] / y.std(-1)[..., None, None]

    monkeypatch.setitem(exporting._WRITERS, ".onnx", faulty)
    (path := tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(RuntimeError, match="gave nan where the model gives 0"):
        export(fit(panel(), max_steps=0), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_what_cant_be_exported_is_named(tmp_path):
    path = tmp_path / "model.onnx"
    both = NeuralForecast([model(alias="first"), model(alias="second", loss=IQLoss())], freq=1)
    with pytest.raises(ValueError, match="has not been fitted"):
        export(both, path)
    both.fit(panel())
    with pytest.raises(ValueError, match=r"name must be one of .*'first', 'second'"):
        export(both, path)
    with pytest.raises(ValueError, match="fit with MQLoss"):
        export(both, path, name="second")
    with pytest.raises(ValueError, match="path must end in"):
        export(both, tmp_path / "model.bin", name="first")
    with pytest.raises(TypeError, match="the NeuralForecast object that fitted"):
        export(KOSS(H, INPUT_SIZE), path)
    assert not path.exists()
