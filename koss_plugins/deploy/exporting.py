"""Writing a fitted model to a file that runs without this package or its host."""

import dataclasses
import json
import tempfile
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from koss_plugins._extras import require
from koss_plugins.adapters.standalone import Layout, open_fitted
from koss_plugins.deploy.forms import Run, StepForm, WindowForm
from koss_plugins.networks.validation import check_choice

LAYOUT_KEY = "layout.json"
_TOLERANCE = 2e-3
_FORMS = {"window": WindowForm, "step": StepForm}


def _write_program(module: WindowForm, path: Path, layout: str) -> Run:
    torch.export.save(module.program(), path, extra_files={LAYOUT_KEY: layout})
    return torch.export.load(path).module()


def _write_torchscript(module: WindowForm, path: Path, layout: str) -> Run:
    jit: Any = torch.jit
    if not hasattr(jit, "trace"):
        raise ValueError(f"torch {torch.__version__} has no TorchScript; export to .pt2 or .onnx")
    traced = jit.trace(module, module.example(), check_trace=False)
    jit.save(traced, path, _extra_files={LAYOUT_KEY: layout})
    return jit.load(path)


def _median_by_sorting(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """ONNX has no `nanmedian`, which the host's robust scalers use."""
    count = (~x.isnan()).to(torch.int64).sum(dim, keepdim=True)
    values, order = torch.where(x.isnan(), torch.inf, x).sort(dim)
    middle = (count - 1).clamp(min=0) // 2
    found = torch.where(count > 0, values.gather(dim, middle), torch.nan), order.gather(dim, middle)
    return found if keepdim else (found[0].squeeze(dim), found[1].squeeze(dim))


def _write_onnx(module: WindowForm, path: Path, layout: str) -> Run:
    require("onnxscript", "export")
    runtime = require("onnxruntime", "export")
    program, median = module.program(), torch.ops.aten.nanmedian.dim
    if any(node.target is median for node in program.graph.nodes):
        program = program.run_decompositions({median: _median_by_sorting})
    exported: Any = torch.onnx.export(
        program,
        input_names=module.names,
        output_names=module.outputs,
        verbose=False,
        optimize=False,
    )
    # The full optimizer takes longer than the export, and runtimes do the rest as they load.
    from onnxscript import optimizer

    optimizer.fold_constants(exported.model)
    optimizer.remove_unused_nodes(exported.model)
    exported.model.metadata_props[LAYOUT_KEY] = layout
    exported.save(path)
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*tensors: Tensor) -> Any:
        inputs = {name: x.numpy() for name, x in zip(module.names, tensors, strict=True)}
        found = [torch.from_numpy(x) for x in session.run(None, inputs)]
        return found if len(found) > 1 else found[0]

    return run


def _check(run: Run, module: WindowForm) -> None:
    found, expected = (torch.cat([*module.probe(each)]) for each in (run, module))
    size = expected.nan_to_num().abs().amax((1, 2, 3), keepdim=True) + 1
    agrees = ((found - expected).abs() <= _TOLERANCE * size) | (found.isnan() & expected.isnan())
    if not agrees.all():
        raise RuntimeError(
            f"the exported file gave {float(found[~agrees][0]):g} where the model gives "
            f"{float(expected[~agrees][0]):g}, so it was not kept. Try another format, or other "
            "versions of torch and the runtime"
        )


_WRITERS: dict[str, Callable[[WindowForm, Path, str], Run]] = {
    ".onnx": _write_onnx,
    ".pt2": _write_program,
    ".pt": _write_torchscript,
}


def export(
    model: Any,
    path: str | PathLike[str],
    *,
    form: Literal["window", "step"] = "window",
    name: str | None = None,
    series: list[Any] | None = None,
) -> Layout:
    """Write the model, with its scaling, mask and covariates. docs/deploy.md gives the inputs.

    The file is run and compared with the model before it takes its place.

    Args:
        model: A fitted `KOSSModel` or `TimeProModel`, or a fitted `NeuralForecast`.
        path: Its suffix picks the format: `.onnx`, `.pt2` for `torch.export`, or `.pt` for
            TorchScript.
        form: "window" forecasts from a whole history. "step" takes one value and a state, and
            gives the forecast and the next state.
        name: Which of a `NeuralForecast`'s models, if it has more than one of ours.
        series: With `local_scaler_type`, the series whose scalers to include. None is all.

    Returns:
        What lies along each axis. The file holds it too, as "layout.json".
    """
    path = Path(path)
    if path.suffix not in _WRITERS:
        raise ValueError(f"path must end in one of {list(_WRITERS)}, got {path.name!r}")
    check_choice("form", form, list(_FORMS))
    standalone = open_fitted(model, name).standalone(series)
    standalone.check_outputs()
    with torch.no_grad(), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        module, draft = _FORMS[form](standalone).eval(), Path(folder, path.name)
        layout = json.dumps(dataclasses.asdict(module.layout))
        _check(_WRITERS[path.suffix](module, draft, layout), module)
        draft.replace(path)
    return module.layout
