"""Selective copying with correlated distractors, for blocks of one size that are trained alike.

python -m benchmarks.copying
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad, silu

import koss_plugins
from benchmarks.fingerprint import Source
from benchmarks.measure import show
from benchmarks.results import collect, options_parser
from benchmarks.variants import Mamba
from koss_plugins._saved.derivative import WindowDerivative
from koss_plugins.layers.koss_block import KOSSBlock
from koss_plugins.ops import linear_scan

LENGTH, TOKENS, SYMBOLS = 128, 8, 8
SIZE, STATES = 32, 4
_GROWING_SHARE = 0.7  # of training, over which the sequences grow to their full length
_POINTS_PER_STEP = 16 * (LENGTH + TOKENS)
_TEST_SEQUENCES = 4000


class Puzzle(NamedTuple):
    inputs: Tensor
    """A channel for each symbol, and one that marks the last steps, where the answer is read."""
    answer: Tensor
    decoys: Tensor
    """For each real token, the symbols of the distractors between it and its real neighbours."""


def draw(count: int, length: int) -> Puzzle:
    places = torch.rand(count, length).topk(2 * TOKENS).indices
    real, copies = places[:, :TOKENS].sort().values, places[:, TOKENS:].contiguous()
    symbols, rows = torch.randint(SYMBOLS, (count, TOKENS)), torch.arange(count)[:, None]
    inputs = torch.zeros(count, length + TOKENS, SYMBOLS + 1)
    inputs[rows, real, symbols] = torch.empty(count, TOKENS).uniform_(0.55, 1)
    inputs[rows, copies, symbols] = torch.empty(count, TOKENS).uniform_(0.1, 0.45)
    inputs[:, length:, -1] = 1
    between = torch.zeros(count, TOKENS + 1, SYMBOLS, dtype=torch.bool)
    between[rows, torch.searchsorted(real, copies), symbols] = True
    return Puzzle(inputs, symbols, between[:, :-1] | between[:, 1:])


def finite_differences(length: int) -> Tensor:
    eye = torch.eye(length)
    return eye.diff(dim=0, prepend=eye[:1])


def _koss(spectral: bool) -> nn.Module:
    """The exact closed loop, with time scales as slow as those that the others start from."""
    derivative = WindowDerivative(LENGTH + TOKENS, "spectral", 1.5)
    matrix = functools.cache(derivative.as_matrix if spectral else finite_differences)
    derivative.forward = lambda x, _: torch.bmm(matrix(x.shape[1]).expand(len(x), -1, -1), x)
    block = KOSSBlock(SIZE, STATES, 8, 1, derivative, initial_steps=(0.002, 0.05))
    block.w2.data.normal_(std=0.5)  # there is no warm-up, so the gain needn't start level
    return block


def _mamba() -> nn.Module:
    """mambapy's block on our scan, which gives the same numbers sooner."""

    def scan(x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor) -> Tensor:
        decay = (delta[:, :, None] * A.T.contiguous()).exp()
        states = linear_scan(decay, (delta * x)[:, :, None] * B[..., None])
        return (states * C[..., None]).sum(2) + D * x

    mamba = Mamba(SIZE, STATES)
    mamba.block.selective_scan = scan
    return mamba


class FixedStateSpace(nn.Module):
    """A diagonal S4-style block: gated like the others, but its recurrence ignores the input."""

    def __init__(self) -> None:
        super().__init__()
        self.signal, self.gate, self.projection = (nn.Linear(SIZE, SIZE) for _ in range(3))
        log_step = torch.empty(SIZE).uniform_(math.log(1e-3), math.log(0.1))
        self.log_rate = nn.Parameter(log_step + torch.arange(1.0, STATES + 1).log()[:, None])
        self.readout = nn.Parameter(torch.randn(STATES, SIZE))
        self.skip = nn.Parameter(torch.ones(SIZE))

    def forward(self, tokens: Tensor, *_: Any) -> Tensor:
        x, decay = silu(self.signal(tokens)), torch.exp(-self.log_rate.exp())
        states = linear_scan(decay, (1 - decay) * x[:, :, None])
        y = (states * self.readout).sum(2) + self.skip * x
        return tokens + self.projection(y * silu(self.gate(tokens)))


BLOCKS = {
    "KOSS": lambda: _koss(spectral=True),
    "KOSS, finite differences": lambda: _koss(spectral=False),
    "Mamba": _mamba,
    "S4-style": FixedStateSpace,
}


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


class Copier(nn.Module):
    """Two blocks. Everything around them acts on one step at a time."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.embed = _mlp(SYMBOLS + 1, SIZE, SIZE)
        self.slots = nn.Parameter(torch.randn(TOKENS, SIZE))
        self.blocks = nn.ModuleList(BLOCKS[kind]() for _ in range(2))
        self.norm, self.between = nn.LayerNorm(SIZE), _mlp(SIZE, 2 * SIZE, SIZE)
        self.output = nn.Sequential(nn.LayerNorm(SIZE), _mlp(SIZE, 4 * SIZE, SYMBOLS))

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.blocks
        tokens = self.embed(4 * x) + pad(self.slots, (0, 0, x.shape[1] - TOKENS, 0))
        tokens = self.norm(first(tokens))
        return self.output(second(tokens + self.between(tokens))[:, -TOKENS:])


def train(model: Copier, steps: int, rate: float) -> None:
    """Sequences start with no blank step and grow. At full length no block leaves chance soon."""
    optimizer = torch.optim.Adam(model.parameters(), rate, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 50, 1, 3 * (1 - step / steps))
    )
    for step in range(steps):
        grown = min(1, step / steps / _GROWING_SHARE) ** 2
        length = round(2 * TOKENS * (LENGTH / 2 / TOKENS) ** grown)
        puzzle = draw(min(64, _POINTS_PER_STEP // (length + TOKENS)), length)
        optimizer.zero_grad()
        cross_entropy(model(puzzle.inputs).mT, puzzle.answer).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()


def score(model: Copier) -> dict[str, float]:
    """Percentages of the tokens of fresh sequences."""
    puzzle = draw(_TEST_SEQUENCES, LENGTH)
    with torch.no_grad():
        given = torch.cat([model(part).argmax(-1) for part in puzzle.inputs.split(100)])
    wrong, lured = given != puzzle.answer, puzzle.decoys.gather(2, given[..., None])[..., 0]
    found = {"right": ~wrong, "false alarms": wrong & lured, "misses": wrong & ~lured}
    return {name: 100 * float(x.float().mean()) for name, x in found.items()}


def measure(block: str, seed: int, steps: int, rate: float) -> dict[str, Any]:
    torch.manual_seed(seed)
    model = Copier(block)
    train(model, steps, rate)
    weights = sum(weight.numel() for weight in model.blocks.parameters())
    return {"weights": weights, "validation": score(model)["right"]} | score(model)


def sources(**_: Any) -> list[Source]:
    """Every block runs on our scan, so all rows depend on the package."""
    return [measure, koss_plugins]


def main() -> None:
    parser = options_parser(__doc__, "copying", data=False)
    parser.add_argument("--blocks", nargs="+", default=list(BLOCKS), choices=BLOCKS)
    parser.add_argument("--steps", type=int, default=12_000)
    parser.add_argument("--rates", nargs="+", type=float, default=[0.01, 0.003])
    options = parser.parse_args()
    torch.set_flush_denormal(True)  # a state that decays over blank steps would crawl
    runs = itertools.product(options.seeds, options.rates, options.blocks)
    keys = [{"block": b, "seed": s, "steps": options.steps, "rate": r} for s, r, b in runs]
    rows = collect(options, keys, measure, sources)
    means = rows.groupby(["block", "rate"], sort=False).mean(numeric_only=True)
    show(means["validation"].unstack().round(1))
    best = means.loc[means["validation"].groupby("block", sort=False).idxmax()]
    show(best[["weights", "right", "false alarms", "misses"]].round(1))


if __name__ == "__main__":
    main()
