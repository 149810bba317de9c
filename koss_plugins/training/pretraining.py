"""Remake the weights that KOSS starts from, on made-up series alone.

    python -m koss_plugins.training.pretraining [--steps N] [--seed N] [--output FILE]

It uses a GPU if there is one.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from tqdm import tqdm

from koss_plugins.layers.filters import Ahead
from koss_plugins.layers.gains import Controls
from koss_plugins.layers.quantiles import KNOTS, pinball
from koss_plugins.layers.time_axis import at
from koss_plugins.networks.forecaster import Forecaster, Series
from koss_plugins.networks.koss import KOSSConfig
from koss_plugins.networks.pretrained import WEIGHTS, corner
from koss_plugins.training.synthetic import Generator, Sample

STEPS = 18_000
_CALENDARS_PER_STEP, _VALUES, _ORIGINS, _STEPS_AHEAD = 2, 5000, 400, 5
_WARMUP_STEPS, _DECAY_SHARE = 60, 0.7
_CORRUPTION_WEIGHT = 0.3
# Now and then only the first units of each layer train, so that a smaller model can keep those.
_NARROW_EVERY = 8
_NARROW_SIZES = {
    "hidden_size": (4, 8, 16, 24, 32),
    "state_size": (1, 2, 4, 8),
    "gain_hidden_size": (2, 4, 8),
    "head_size": (6, 16, 32, 64, 128),
}


class _Stage(NamedTuple):
    length: float
    """As a multiple of the steps."""
    rate: float
    spike_weight: float
    """How much worse it is to believe a spike than to doubt a true value."""


# The first stage learns how likely a spike is. The second has the gain fall where it is in doubt.
_STAGES = (_Stage(1, 4e-3, 1), _Stage(0.1, 1e-3, 12))


def _loss(
    forecaster: torch.nn.Module, sample: Sample, spike_weight: float, device: torch.device
) -> Tensor:
    """The pinball loss at random origins and steps, and the loss of telling spikes from values."""
    raw, mask, is_spike = (torch.from_numpy(x)[..., None].to(device) for x in sample[:3])
    values = ((raw - raw[:, :1]) * mask).float()
    rows, length = mask.shape[:2]
    series = Series(values, mask, -raw[:, :1].float(), sample.periods)

    shape = rows, max(4, _ORIGINS // rows), _STEPS_AHEAD
    origins = ((length - 1) * torch.rand(*shape[:2], 1, device=device) ** 0.6).long()
    reach = (length - 1 - origins).clamp(max=sample.horizon)
    steps = 1 + (reach * torch.rand(shape, device=device) ** 1.5).long()
    elapsed = None
    if sample.dt is not None:
        dt = torch.from_numpy(sample.dt)[..., None].to(values)
        series = series._replace(controls=Controls(dt))
        elapsed = at(dt.cumsum(1), origins + steps) - at(dt.cumsum(1), origins)
    decoded, filtered = forecaster(series, Ahead(origins, steps), elapsed)

    quantiles = decoded.median + decoded.deviations
    is_positive = (raw.cummin(1).values >= 0).squeeze(-1)
    floor = torch.where(at(is_positive, origins)[..., None], series.zero[..., None], -torch.inf)
    quantiles = torch.lerp(quantiles, quantiles.maximum(floor), 0.95)
    losses = pinball(at(values, origins + steps) - quantiles, KNOTS)

    # A scale that the outcome has no part in keeps the quantiles unbiased.
    usual = (values.diff(dim=1).abs().sqrt().mean((1, 2)) ** 2)[:, None, None]
    widths = (quantiles[..., -3] - quantiles[..., 2]).detach().mean(-1, keepdim=True)
    typical = (widths + 0.05 * usual + 1e-12).sqrt().mean(1, keepdim=True) ** 2
    typical = typical + 1e-3 * values.abs().mean((1, 2))[:, None, None] + 1e-6
    scaled = 8 * losses / (0.7 * typical + 0.3 * widths)
    scaled = 30 * (scaled / 30).log1p() * at(mask, origins + steps)[..., 0]
    corruption = binary_cross_entropy_with_logits(
        filtered.trust_logit, 1.0 * ~is_spike, mask * (1.0 + (spike_weight - 1) * is_spike)
    )
    return scaled.mean() + _CORRUPTION_WEIGHT * corruption


def _narrowed(
    make: Callable[..., Forecaster], whole: Forecaster, device: torch.device
) -> torch.nn.Module:
    """A smaller forecaster on views of the weights of `whole`."""
    sizes = {k: v[int(torch.randint(len(v), ()))] for k, v in _NARROW_SIZES.items()}
    small = make(**sizes).to(device)
    for name, weight in list(small.named_parameters()):
        path, _, leaf = name.rpartition(".")
        delattr(small.get_submodule(path), leaf)
        setattr(small.get_submodule(path), leaf, corner(whole.get_parameter(name), weight.shape))
    return small


def pretrain(make: Callable[..., Forecaster], steps: int, seed: int) -> Forecaster:
    """`make` builds a forecaster, with any of the config's sizes changed."""
    torch.manual_seed(seed)
    forecaster = make().to("cuda" if torch.cuda.is_available() else "cpu")
    for number, stage in enumerate(_STAGES):
        if number:
            torch.manual_seed(seed + number)
        _train(forecaster, make, stage, round(stage.length * steps), Generator(seed + number))
    return forecaster.cpu().eval()


def _train(
    forecaster: Forecaster,
    make: Callable[..., Forecaster],
    stage: _Stage,
    steps: int,
    generator: Generator,
) -> None:
    device = next(forecaster.parameters()).device
    weights = dict(forecaster.named_parameters())
    matrices = [w for k, w in weights.items() if k.endswith(".weight") and min(w.shape) >= 24]
    matrices = [w for w in matrices if w is not forecaster.decoder.outputs.weight]
    others = [w for w in weights.values() if all(w is not matrix for matrix in matrices)]
    optimizers = (
        torch.optim.Muon(matrices, stage.rate, weight_decay=0.03, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, stage.rate, betas=(0.9, 0.98), weight_decay=0, fused=True),
    )
    progress, recent = tqdm(range(steps), mininterval=20), 0.0
    for step in progress:
        for draw in range(_CALENDARS_PER_STEP):
            is_narrow = draw == 0 and step % _NARROW_EVERY == 0
            network = _narrowed(make, forecaster, device) if is_narrow else forecaster
            loss = _loss(network, generator.sample(_VALUES), stage.spike_weight, device)
            loss.backward()
            recent += max(1 / (step + 1), 0.002) * (loss.item() - recent)
        is_finite = torch.nn.utils.clip_grad_norm_(weights.values(), 1.0).isfinite()
        share = min((step + 1) / _WARMUP_STEPS, 1, (steps - step) / (_DECAY_SHARE * steps))
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = stage.rate * share
            if is_finite:
                optimizer.step()
            optimizer.zero_grad()
        progress.set_postfix(loss=f"{recent:.3f}", refresh=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=WEIGHTS)
    options = parser.parse_args()
    torch.set_flush_denormal(True)
    torch.save(
        pretrain(KOSSConfig().forecaster, options.steps, options.seed).state_dict(), options.output
    )


if __name__ == "__main__":
    main()
