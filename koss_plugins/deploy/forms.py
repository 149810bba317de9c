"""The two forms of an exported model: of a whole window, and of one step with its state."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from koss_plugins.adapters.standalone import Inputs, Standalone
from koss_plugins.layers.carry import flattened, has_begun, unflattened

_PROBES, _PROBED_STEPS = 5, 20
type Run = Callable[..., Any]
"""A form, or its file loaded again."""


class WindowForm(nn.Module):
    """Takes only the inputs that the model has. An empty window, refused by a host, gives NaN."""

    outputs: Sequence[str] = ("forecast",)

    def __init__(self, model: Standalone) -> None:
        super().__init__()
        self.model, self.layout = model, model.layout
        self.names = [name for name in Inputs._fields if name == "y" or getattr(model.layout, name)]

    def _inputs(self, tensors: Sequence[Tensor]) -> Inputs:
        return Inputs(**dict(zip(self.names, tensors, strict=False)))

    def forward(self, *tensors: Tensor) -> Any:
        inputs = self._inputs(tensors)
        count = (~inputs.y.isnan()).float().sum(-1)
        if self.model.network.config.multivariate:
            count = count.amin(1, keepdim=True)
        return torch.where(count.gt(0)[..., None, None], self.model(inputs), torch.nan)

    def _ones(self, batch: int, steps: int) -> list[Tensor]:
        layout = self.layout
        shapes = {
            "y": (steps,),
            "past": (len(layout.past), steps),
            "future": (len(layout.future), steps + layout.horizon),
            "static": (len(layout.static),),
        }
        sizes = (shapes[name] for name in self.names if name in shapes)
        return [torch.ones(batch, layout.series, *size, dtype=self.model.dtype) for size in sizes]

    def example(self) -> tuple[Tensor, ...]:
        return tuple(self._ones(2, self.layout.input_size))

    def _probes(self, steps: int) -> list[Tensor]:
        """Histories on which runtimes tend to differ: flat ones, short ones, and ones with gaps."""
        y, *covariates = self._ones(_PROBES, steps)
        y[0], y[1] = 0, 3
        y[2:] = 5 + torch.rand(y[2:].shape, generator=torch.Generator().manual_seed(0))
        y[3, :, :-1] = y[4, :, 1::3] = torch.nan
        return [y, *covariates]

    def probe(self, run: Run) -> Iterator[Tensor]:
        """Forecasts of hard cases."""
        yield run(*self._probes(self.layout.input_size))

    def program(self) -> torch.export.ExportedProgram:
        any_batch = tuple({0: torch.export.Dim.DYNAMIC} for _ in self.names)
        return torch.export.export(self, self.example(), dynamic_shapes=(any_batch,))


class StepForm(WindowForm):
    """A window of one step, and then the state before it. It also gives the state after."""

    outputs = ("forecast", "next_state")

    def __init__(self, model: Standalone) -> None:
        super().__init__(model)
        model.check_is_current()
        self.like = model.network.new_state(model.window(self._inputs(self._ones(1, 1))))
        size = flattened(self.like).shape[-1]
        self.layout = dataclasses.replace(model.layout, input_size=1, state_size=size)
        self.names.append("state")

    def forward(self, *tensors: Tensor) -> Any:
        model, state = self.model, unflattened(tensors[-1], self.like)
        forecast, state = model.network.step(model.window(self._inputs(tensors[:-1])), state)
        found = torch.where(has_begun(state)[..., None, None], model.outputs(forecast), torch.nan)
        return found, flattened(state).to(model.dtype)

    def _new_state(self, batch: int) -> Tensor:
        return torch.zeros(
            batch, self.layout.series, self.layout.state_size, dtype=self.model.dtype
        )

    def example(self) -> tuple[Tensor, ...]:
        return *self._ones(2, 1), self._new_state(2)

    def probe(self, run: Run) -> Iterator[Tensor]:
        state, (_, *covariates) = self._new_state(_PROBES), self._ones(_PROBES, 1)
        for y in self._probes(_PROBED_STEPS)[0].split(1, -1):
            forecast, state = run(y.contiguous(), *covariates, state)
            yield forecast
