"""The forecaster with hyper-state blocks, through which the series of a panel inform each other."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from koss_plugins._shapes import Float, Int
from koss_plugins.layers.decoder import Decoded
from koss_plugins.layers.derivative import Derivative
from koss_plugins.layers.filters import Ahead, Observations, track
from koss_plugins.layers.hints import LEVEL_HINTS, Borrowed, BorrowedSeasons, HintReader, Shared
from koss_plugins.layers.hyper_state_block import HyperStateBlock, Signals, VariableBranch
from koss_plugins.layers.innovations import LEAST_SIZE
from koss_plugins.layers.lags import lag_windows, lags_ahead
from koss_plugins.layers.mixing import Alignment, Pool
from koss_plugins.layers.time_axis import Trail
from koss_plugins.networks.forecaster import Forecaster, Scanned, Series

_SHAPE_LAGS = (1, 2, 3, 4, 5, 6, 8, 10, 13, 17, 23, 30)
_LEVEL_DECAY, _SIZE_DECAY = 0.985, 0.995
_LARGEST_DEVIATION = 6.0  # sizes
_WILD = 4.0  # a squashed innovation, of about 50 sizes


class _Read(NamedTuple):
    tokens: Float[Tensor, "rows time size"]
    signals: Signals
    seen: Observations
    belief: Float[Tensor, "rows time 1"]
    deviation_size: Float[Tensor, "rows time 1"]
    innovation_size: Float[Tensor, "rows time 1"]


class _Heard(NamedTuple):
    """What the decoder is told besides the filters."""

    deviations: Trail
    sizes: Trail
    """Of the deviations, and of the innovations."""
    shared: Trail | None
    borrowed: list[Borrowed]


class PanelForecaster(Forecaster):
    lags: Tensor
    shape_lags: Tensor

    def __init__(
        self,
        blocks: Sequence[HyperStateBlock],
        derivative: Derivative,
        size: int,
        width: int,
        dropout: float,
        lags: Int[Tensor, " lags"],
        checkpointing: bool,
    ) -> None:
        super().__init__(blocks, derivative, size, width, dropout)
        self.checkpointing, mixes = checkpointing, blocks[0].variable is not None
        self.shape = nn.Linear(len(_SHAPE_LAGS), size, bias=False)
        self.level_hints = HintReader(LEVEL_HINTS, width) if mixes else None
        self.seasons = BorrowedSeasons(width) if mixes else None
        self.lag_hints = HintReader((1 + mixes) * len(lags), width) if len(lags) else None
        self.register_buffer("lags", lags)
        self.register_buffer("shape_lags", torch.tensor(_SHAPE_LAGS), persistent=False)
        with torch.no_grad():
            self.shape.weight.mul_(0.1)

    def _read(self, series: Series) -> _Read:
        observed, time = series.observations(), series.time
        tokens, innovation, innovation_size = self.embed(series, observed)
        x, mask = observed[:2]
        # The block decides what to believe, but that comes later. This keeps out the wildest.
        belief = mask * (4 * (_WILD - innovation.abs())).clamp(min=-40).sigmoid()
        seen = observed._replace(weight=belief)
        away = (x - track(seen, x.new_full((1,), _LEVEL_DECAY)).lagged()) * belief
        roots = seen._replace(values=away.detach().abs().sqrt())
        size = 1.5 * track(roots, x.new_full((1,), _SIZE_DECAY)).now.square() + LEAST_SIZE
        deviation = _LARGEST_DEVIATION * (away / size / _LARGEST_DEVIATION).tanh()
        # Series have no ids, so they find their like by the shape of their latest steps.
        shape = lag_windows(time.keep(deviation, max(_SHAPE_LAGS)), self.shape_lags)
        tokens = tokens + self.shape(shape)
        tokens = tokens if series.identity is None else tokens + series.identity
        alone = Alignment(1, mask.new_zeros(mask.shape[0], 1, dtype=torch.int64))
        signals = Signals(torch.cat([deviation, innovation], -1), mask, series.panel or alone, time)
        return _Read(tokens, signals, observed, belief, size, innovation_size)

    def _through(self, blocks: Iterable[nn.Module], read: _Read) -> tuple[Tensor, Trail]:
        """The tokens after those blocks, and the deviations as the first one heard them."""
        tokens, deviations = read.tokens, Trail(read.signals.values)
        pools = read.signals.panel.pools.blocks
        for layer, block in enumerate(blocks):
            inputs = tokens, read.signals, self.lags, pools[layer] if pools else None
            if self.checkpointing and self.training:
                tokens, heard = checkpoint(block, *inputs, use_reentrant=False)
            else:
                tokens, heard = block(*inputs)
            deviations = deviations if layer else heard
        return tokens, deviations

    def state(self, series: Series) -> Float[Tensor, "rows time size"]:
        return self._through(self.blocks, self._read(series))[0]

    def pool(self, series: Series) -> Pool:
        """What these rows write in the first block whose pools they aren't given."""
        read = self._read(series)
        *done, block = self.blocks[: len(read.signals.panel.pools.blocks) + 1]
        branch = cast(VariableBranch, block.variable)
        return branch.pool(self._through(done, read)[0], read.signals)

    def scan(self, series: Series) -> Scanned:
        read, time = self._read(series), series.time
        state, deviations = self._through(self.blocks, read)
        hints, borrowed = None, []
        if self.seasons is not None:
            seen, others = read.seen._replace(weight=read.belief), deviations.now[..., 1:]
            shared = Shared.of(seen._replace(values=deviations.now))
            hints, loading = shared.hints, time.keep(shared.loading * read.deviation_size)
            borrowed = [Borrowed.of(seen, others, loading, period) for period in series.periods]
        sizes = time.keep(torch.cat([read.deviation_size, read.innovation_size], -1))
        heard = _Heard(deviations, sizes, hints, borrowed)
        return self.filter(state, series, read.seen)._replace(panel=heard)

    def decode(
        self, scanned: Scanned, ahead: Ahead, elapsed: Tensor | None, covariates: Tensor | None
    ) -> Decoded:
        deviations, sizes, shared, borrowed = scanned.panel
        (size, innovation_size), hints = ahead.latest(sizes).chunk(2, -1), []
        unit = innovation_size + 0.1 * size
        if self.level_hints is not None:
            hints.append((self.level_hints, ahead.latest(shared) * (size / unit)))
        if self.lag_hints is not None:
            hints.append((self.lag_hints, lags_ahead(deviations, self.lags, ahead)))
        for reader, found in hints:
            covariates = reader.shown(found) + (0 if covariates is None else covariates)

        decoded = super().decode(scanned, ahead, elapsed, covariates)
        move = sum(reader.move(found, decoded.hidden) for reader, found in hints)
        decoded = decoded._replace(median=decoded.median + unit * move)
        return decoded if self.seasons is None else self.seasons(decoded, borrowed, ahead)
