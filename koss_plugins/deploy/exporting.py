"""Writing a fitted model to a file that runs without this package or its host."""

import dataclasses
import json
import tempfile
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from koss_plugins._extras import require
from koss_plugins.adapters.standalone import Inputs, Layout, Standalone, open_fitted

LAYOUT_KEY = "layout.json"
_PROBES, _TOLERANCE = 5, 2e-3
Run: TypeAlias = Callable[..., Tensor]
"""A written file, loaded again."""


class _Exported(nn.Module):
    """Takes only the inputs that the model has. An empty window, refused by a host, gives NaN."""

    def __init__(self, model: Standalone) -> None:
        super().__init__()
        self.model = model
        self.names = [name for name in Inputs._fields if name == "y" or getattr(model.layout, name)]

    def forward(self, *tensors: Tensor) -> Tensor:
        inputs = Inputs(**dict(zip(self.names, tensors, strict=True)))
        count = (~inputs.y.isnan()).float().sum(-1)
        if self.model.network.config.multivariate:
            count = count.amin(1, keepdim=True)
        return torch.where(count.gt(0)[..., None, None], self.model(inputs), torch.nan)

    def example(self) -> tuple[Tensor, ...]:
        layout = self.model.layout
        shapes = {
            "y": (layout.input_size,),
            "past": (len(layout.past), layout.input_size),
            "future": (len(layout.future), layout.input_size + layout.horizon),
            "static": (len(layout.static),),
        }
        ones = (torch.ones(2, layout.series, *shapes[name]) for name in self.names)
        return tuple(x.to(self.model.dtype) for x in ones)

    def probes(self) -> tuple[Tensor, ...]:
        """Windows on which runtimes tend to differ: flat ones, short ones, and ones with gaps."""
        y, *covariates = (x[:1].expand(_PROBES, *x.shape[1:]).clone() for x in self.example())
        y[0], y[1] = 0, 3
        y[2:] = 5 + torch.rand(y[2:].shape, generator=torch.Generator().manual_seed(0))
        y[3, :, :-1] = y[4, :, 1::3] = torch.nan
        return y, *covariates

    def program(self) -> torch.export.ExportedProgram:
        any_batch = tuple({0: torch.export.Dim.DYNAMIC} for _ in self.names)
        return torch.export.export(self, self.example(), dynamic_shapes=(any_batch,))


def _write_program(module: _Exported, path: Path, layout: str) -> Run:
    torch.export.save(module.program(), path, extra_files={LAYOUT_KEY: layout})
    return torch.export.load(path).module()


def _write_torchscript(module: _Exported, path: Path, layout: str) -> Run:
    if not hasattr(torch.jit, "trace"):
        raise ValueError(f"torch {torch.__version__} has no TorchScript; export to .pt2 or .onnx")
    traced = torch.jit.trace(module, module.example(), check_trace=False)
    torch.jit.save(traced, path, _extra_files={LAYOUT_KEY: layout})
    return torch.jit.load(path)


def _median_by_sorting(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """ONNX has no `nanmedian`, which the host's robust scalers use."""
    count = (~x.isnan()).to(torch.int64).sum(dim, keepdim=True)
    values, order = torch.where(x.isnan(), torch.inf, x).sort(dim)
    middle = (count - 1).clamp(min=0) // 2
    found = torch.where(count > 0, values.gather(dim, middle), torch.nan), order.gather(dim, middle)
    return found if keepdim else (found[0].squeeze(dim), found[1].squeeze(dim))


def _write_onnx(module: _Exported, path: Path, layout: str) -> Run:
    require("onnxscript", "export")
    runtime = require("onnxruntime", "export")
    program, median = module.program(), torch.ops.aten.nanmedian.dim
    if any(node.target is median for node in program.graph.nodes):
        program = program.run_decompositions({median: _median_by_sorting})
    exported: Any = torch.onnx.export(
        program,
        input_names=module.names,
        output_names=["forecast"],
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

    def run(*tensors: Tensor) -> Tensor:
        inputs = {name: x.numpy() for name, x in zip(module.names, tensors, strict=True)}
        return torch.from_numpy(session.run(None, inputs)[0])

    return run


def _check(run: Run, module: _Exported) -> None:
    probes = module.probes()
    found, expected = run(*probes), module(*probes)
    size = expected.nan_to_num().abs().amax((1, 2, 3), keepdim=True) + 1
    agrees = ((found - expected).abs() <= _TOLERANCE * size) | (found.isnan() & expected.isnan())
    if not agrees.all():
        raise RuntimeError(
            f"the exported file gave {float(found[~agrees][0]):g} where the model gives "
            f"{float(expected[~agrees][0]):g}, so it was not kept. Try another format, or other "
            "versions of torch and the runtime"
        )


_WRITERS: dict[str, Callable[[_Exported, Path, str], Run]] = {
    ".onnx": _write_onnx,
    ".pt2": _write_program,
    ".pt": _write_torchscript,
}


def export(
    model: Any,
    path: str | PathLike[str],
    *,
    name: str | None = None,
    series: list[Any] | None = None,
) -> Layout:
    """Write the model, with its scaling, mask and covariates. docs/deploy.md gives the inputs.

    The file is run and compared with the model before it takes its place.

    Args:
        model: A fitted `KOSSModel` or `TimeProModel`, or a fitted `NeuralForecast`.
        path: Its suffix picks the format: `.onnx`, `.pt2` for `torch.export`, or `.pt` for
            TorchScript.
        name: Which of a `NeuralForecast`'s models, if it has more than one of ours.
        series: With `local_scaler_type`, the series whose scalers to include. None is all.

    Returns:
        What lies along each axis. The file holds it too, as "layout.json".
    """
    path = Path(path)
    if path.suffix not in _WRITERS:
        raise ValueError(f"path must end in one of {list(_WRITERS)}, got {path.name!r}")
    standalone = open_fitted(model, name).standalone(series)
    standalone.check_outputs()
    module, layout = _Exported(standalone).eval(), json.dumps(dataclasses.asdict(standalone.layout))
    with torch.no_grad(), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        _check(_WRITERS[path.suffix](module, draft, layout), module)
        draft.replace(path)
    return standalone.layout
