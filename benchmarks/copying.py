"""Selective copying with correlated distractors, for three blocks of one size.

python -m benchmarks.copying
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.results import collect, options_parser
from benchmarks.variants import FixedStateSpace, Mamba
from koss_plugins.layers.derivative import Derivative
from koss_plugins.layers.koss_block import KOSSBlock
from koss_plugins.ops import linear_scan

STEPS, TOKENS, SYMBOLS = 128, 8, 8
SIZE, STATES, LAYERS, BATCH = 32, 8, 2, 32


def draw(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs, the real symbols in order, and which symbols distract next to each of them.

    The last channel marks the `TOKENS` further steps in which the answer is read.
    """
    places = torch.rand(count, STEPS).topk(2 * TOKENS).indices
    real, copies = places[:, :TOKENS].sort().values, places[:, TOKENS:]
    symbols = torch.randint(SYMBOLS, (count, TOKENS))
    x, rows = torch.zeros(count, STEPS + TOKENS, SYMBOLS + 1), torch.arange(count)[:, None]
    x[rows, real, symbols] = torch.empty(count, TOKENS).uniform_(0.55, 1)
    x[rows, copies, symbols] = torch.empty(count, TOKENS).uniform_(0.1, 0.45)
    x[:, STEPS:, -1] = 1
    slot = torch.searchsorted(real, copies.contiguous())
    near = torch.zeros(count, TOKENS + 1, SYMBOLS, dtype=torch.bool)
    near[rows, slot, symbols] = True
    return x, symbols, near[:, :-1] | near[:, 1:]


def _koss() -> nn.Module:
    """The exact closed loop, with the slow time scales that the other two start from."""
    block = KOSSBlock(SIZE, STATES, 8, 1, Derivative(STEPS + TOKENS, "spectral", 1.5), "auto")
    block.log_rate.data -= math.log(10)
    return block


def _mamba() -> nn.Module:
    """mambapy's block on our scan, which gives the same numbers sooner."""

    def scan(x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor) -> Tensor:
        states = linear_scan((delta[..., None] * A).exp(), (delta * x)[..., None] * B[:, :, None])
        return (states * C[:, :, None]).sum(-1) + D * x

    mamba = Mamba(SIZE, STATES)
    mamba.block.selective_scan = scan
    return mamba


BLOCKS = {"KOSS": _koss, "Mamba": _mamba, "S4-style": lambda: FixedStateSpace(SIZE, STATES)}


class Copier(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(SYMBOLS + 1, SIZE), nn.GELU(), nn.Linear(SIZE, SIZE))
        self.slots = nn.Parameter(torch.randn(TOKENS, SIZE))
        self.blocks = nn.ModuleList(BLOCKS[kind]() for _ in range(LAYERS))
        self.norms = nn.ModuleList(nn.LayerNorm(SIZE) for _ in range(LAYERS))
        self.output = nn.Sequential(
            nn.Linear(SIZE, 4 * SIZE), nn.GELU(), nn.Linear(4 * SIZE, SYMBOLS)
        )

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.embed(4 * x) + nn.functional.pad(self.slots, (0, 0, STEPS, 0))
        for block, norm in zip(self.blocks, self.norms, strict=True):
            tokens = norm(block(tokens, torch.ones(())))
        return self.output(tokens[:, STEPS:])


def measure(block: str, seed: int, steps: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    model = Copier(block)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, steps, pct_start=0.1)
    for _ in range(steps):
        x, symbols, _ = draw(BATCH)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x).mT, symbols).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
    x, symbols, near = draw(2000)
    with torch.no_grad():
        answer = model(x).argmax(-1)
    wrong, distracted = answer != symbols, near.gather(2, answer[..., None])[..., 0]
    found = {"right": ~wrong, "false_alarms": wrong & distracted, "misses": wrong & ~distracted}
    weights = sum(p.numel() for p in model.blocks.parameters())
    return {name: 100 * float(x.float().mean()) for name, x in found.items()} | {"weights": weights}


def main() -> None:
    parser = options_parser(__doc__, "copying", data=False)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--blocks", nargs="+", default=list(BLOCKS), choices=BLOCKS)
    options = parser.parse_args()
    keys = [
        {"block": b, "seed": s, "steps": options.steps}
        for b in options.blocks
        for s in options.seeds
    ]
    rows = collect(options, keys, measure).groupby("block", sort=False)
    print(rows[["weights", "right", "false_alarms", "misses"]].mean().round(1).to_string())


if __name__ == "__main__":
    main()
