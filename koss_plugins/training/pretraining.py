"""Remake the weights that the models start from, on made-up series alone.

    python -m koss_plugins.training.pretraining [--models KOSS TimePro] [--seed N] [--output FOLDER]

It uses a GPU if there is one. TimePro starts from the weights of KOSS in that folder.
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from tqdm import tqdm

from koss_plugins.layers.filters import Ahead
from koss_plugins.layers.gains import Controls
from koss_plugins.layers.mixing import Alignment, Mixing
from koss_plugins.layers.quantiles import KNOTS, leaky_floor, pinball
from koss_plugins.layers.time_axis import at
from koss_plugins.networks.forecaster import Forecaster, Series
from koss_plugins.networks.koss import KOSSConfig
from koss_plugins.networks.pretrained import FOLDER, corner, start_from
from koss_plugins.networks.timepro import TimeProConfig
from koss_plugins.training.synthetic import Generator, Sample
from koss_plugins.training.synthetic_panels import PanelGenerator

_CALENDARS_PER_STEP, _ORIGINS, _STEPS_AHEAD = 2, 400, 5
_WARMUP_STEPS, _DECAY_SHARE = 60, 0.7
_CORRUPTION_WEIGHT = 0.3
_SHARED_LAYERS = ("innovations.", "filters.", "decoder.")
_LOW_RANK_SHARE = 0.4
# Now and then only the first units of each layer train, so that a smaller model can keep those.
_NARROW_EVERY = 8
_SHARED_SIZES = {"hidden_size": (4, 8, 16, 24, 32), "head_size": (6, 16, 32, 64, 128)}
_KOSS_SIZES = _SHARED_SIZES | {"state_size": (1, 2, 4, 8), "gain_hidden_size": (2, 4, 8)}
_TIMEPRO_SIZES = _SHARED_SIZES | {
    "state_size": (2, 8, 16, 32),
    "rank": (2, 4, 8, 16),
    "time_branch": (True, False),
    "fusion": ("outer", "concat"),
}


class Stage(NamedTuple):
    steps: int
    rate: float
    spike_weight: float
    """How much worse it is to believe a spike than to doubt a true value."""
    generator: type[Generator] = Generator
    values: int = 5000
    """In one sample."""
    sizes: Mapping[str, Sequence[Any]] = _KOSS_SIZES
    shared_scale: float = 1.0
    """Of the rate, for the weights that both models have."""
    sparse_floor: float = 1.0
    """How much of its mean change the scale of a mostly flat series has at least. Without that its
    rare values pass for outliers, and its upper quantiles fall to 0."""


# KOSS learns how likely a spike is, then has the gain fall where it is in doubt, and then makes
# room for the rare values of sparse series.
KOSS_STAGES = (
    Stage(20_000, 4e-3, 1, sparse_floor=0),
    Stage(2000, 1e-3, 12, sparse_floor=0),
    Stage(2000, 1e-3, 12),
)
TIMEPRO_STAGES = (Stage(5500, 3e-3, 12, PanelGenerator, 6000, _TIMEPRO_SIZES, 0.2),)


def _loss(
    forecaster: torch.nn.Module, sample: Sample, stage: Stage, device: torch.device
) -> Tensor:
    """The pinball loss at random origins and steps, and the loss of telling spikes from values."""
    raw, mask, is_spike = (torch.from_numpy(x)[..., None].to(device) for x in sample[:3])
    values = ((raw - raw[:, :1]) * mask).float()
    rows, length = mask.shape[:2]
    series = Series(values, mask, -raw[:, :1].float(), sample.periods)

    last = (mask * torch.arange(length, device=device)[:, None]).amax(1, keepdim=True)
    shape = rows, max(4, _ORIGINS // rows), _STEPS_AHEAD
    origins = (last * torch.rand(*shape[:2], 1, device=device) ** 0.6).long()
    reach = (last - origins).clamp(max=sample.horizon)
    steps = 1 + (reach * torch.rand(shape, device=device) ** 1.5).long()
    elapsed = None
    if sample.delay is not None:
        delay = torch.from_numpy(sample.delay)[:, None].to(device)
        series = series._replace(panel=Alignment(sample.series, delay))
        for module in forecaster.modules():
            if isinstance(module, Mixing):  # both forms share their weights
                module.is_low_rank = bool(torch.rand(()) < _LOW_RANK_SHARE)
    if sample.dt is not None:
        dt = torch.from_numpy(sample.dt)[..., None].to(values)
        series = series._replace(controls=Controls(dt))
        elapsed = at(dt.cumsum(1), origins + steps) - at(dt.cumsum(1), origins)
    decoded, filtered = forecaster(series, Ahead(origins, steps), elapsed)

    quantiles = decoded.median + decoded.deviations
    is_positive = (raw.cummin(1).values >= 0).squeeze(-1)
    floor = torch.where(at(is_positive, origins)[..., None], series.zero[..., None], -1e30)
    quantiles = leaky_floor(quantiles, floor)
    losses = pinball(at(values, origins + steps) - quantiles, KNOTS)

    # A scale that the outcome has no part in keeps the quantiles unbiased.
    usual = (values.diff(dim=1).abs().sqrt().mean((1, 2)) ** 2)[:, None, None]
    widths = (quantiles[..., -3] - quantiles[..., 2]).detach().mean(-1, keepdim=True)
    typical = (widths + 0.05 * usual + 1e-12).sqrt().mean(1, keepdim=True) ** 2
    typical = typical + 1e-3 * values.abs().mean((1, 2))[:, None, None] + 1e-6
    is_clean = (mask & ~is_spike)[:, 1:] & (mask & ~is_spike)[:, :-1]
    changes, pairs = values.diff(dim=1).abs() * is_clean, is_clean.sum(1, keepdim=True).clamp(min=1)
    flat_share = ((changes == 0) & is_clean).sum(1, keepdim=True) / pairs
    typical = typical + stage.sparse_floor * flat_share * changes.sum(1, keepdim=True) / pairs
    scaled = 8 * losses / (0.7 * typical + 0.3 * widths)
    scaled = 30 * (scaled / 30).log1p() * at(mask, origins + steps)[..., 0]
    corruption = binary_cross_entropy_with_logits(
        filtered.trust_logit, 1.0 * ~is_spike, mask * (1.0 + (stage.spike_weight - 1) * is_spike)
    )
    return scaled.mean() + _CORRUPTION_WEIGHT * corruption


def _narrowed(
    make: Callable[..., Forecaster], whole: Forecaster, sizes: Mapping[str, Sequence[Any]]
) -> torch.nn.Module:
    """A smaller forecaster on views of the weights of `whole`."""
    chosen = {name: size[int(torch.randint(len(size), ()))] for name, size in sizes.items()}
    small = make(**chosen).to(next(whole.parameters()).device)
    for name, weight in list(small.named_parameters()):
        path, _, leaf = name.rpartition(".")
        delattr(small.get_submodule(path), leaf)
        setattr(small.get_submodule(path), leaf, corner(whole.get_parameter(name), weight.shape))
    return small


def pretrain(
    make: Callable[..., Forecaster],
    stages: Sequence[Stage],
    seed: int,
    start: Mapping[str, Tensor] | None = None,
) -> Forecaster:
    """`make` builds a forecaster, with any of the config's sizes changed."""
    torch.manual_seed(seed)
    forecaster = make().to("cuda" if torch.cuda.is_available() else "cpu")
    if start is not None:
        start_from(forecaster, start)
    for number, stage in enumerate(stages):
        _train(forecaster, make, stage, stage.generator(seed + number))
    return forecaster.cpu().eval()


def _train(
    forecaster: Forecaster, make: Callable[..., Forecaster], stage: Stage, generator: Generator
) -> None:
    steps = stage.steps
    device = next(forecaster.parameters()).device
    weights = dict(forecaster.named_parameters())
    matrices = [w for k, w in weights.items() if k.endswith(".weight") and min(w.shape) >= 24]
    matrices = [w for w in matrices if w is not forecaster.decoder.outputs.weight]
    others = [w for w in weights.values() if all(w is not matrix for matrix in matrices)]
    shared = {id(w) for k, w in weights.items() if k.startswith(_SHARED_LAYERS)}

    def groups(chosen: list[Any]) -> list[dict[str, Any]]:
        return [
            {"params": [w for w in chosen if (id(w) in shared) == is_shared], "scale": scale}
            for is_shared, scale in ((True, stage.shared_scale), (False, 1.0))
        ]

    optimizers = (
        torch.optim.Muon(groups(matrices), weight_decay=0.03, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups(others), betas=(0.9, 0.98), weight_decay=0, fused=True),
    )
    progress, recent = tqdm(range(steps), mininterval=20), 0.0
    for step in progress:
        for draw in range(_CALENDARS_PER_STEP):
            is_narrow = draw == 0 and step % _NARROW_EVERY == 0
            network = _narrowed(make, forecaster, stage.sizes) if is_narrow else forecaster
            loss = _loss(network, generator.sample(stage.values), stage, device)
            loss.backward()
            recent += max(1 / (step + 1), 0.002) * (loss.item() - recent)
        is_finite = torch.nn.utils.clip_grad_norm_(weights.values(), 1.0).isfinite()
        share = min((step + 1) / _WARMUP_STEPS, 1, (steps - step) / (_DECAY_SHARE * steps))
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = stage.rate * share * group["scale"]
            if is_finite:
                optimizer.step()
            optimizer.zero_grad()
        progress.set_postfix(loss=f"{recent:.3f}", refresh=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    models = [KOSSConfig.name, TimeProConfig.name]
    parser.add_argument("--models", nargs="+", default=models, choices=models)
    parser.add_argument("--length", type=float, default=1, help="times the usual steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=FOLDER)
    options = parser.parse_args()
    torch.set_flush_denormal(True)
    options.output.mkdir(parents=True, exist_ok=True)
    for config, stages in ((KOSSConfig(), KOSS_STAGES), (TimeProConfig(), TIMEPRO_STAGES)):
        if config.name in options.models:
            start = None
            if config.multivariate:
                start = torch.load(options.output / f"{KOSSConfig.name}.pt")
            scaled = [x._replace(steps=round(options.length * x.steps)) for x in stages]
            trained = pretrain(config.forecaster, scaled, options.seed, start)
            halves = {name: weight.detach().half() for name, weight in trained.named_parameters()}
            torch.save(halves, options.output / f"{config.name}.pt")


if __name__ == "__main__":
    main()
