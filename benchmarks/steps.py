"""A KOSS training step, beside that of the same network on mambapy's blocks.

python -m benchmarks.steps
"""

import torch

from benchmarks.measure import Step, markdown, seconds
from koss_plugins.networks import KOSSConfig, Network, NetworkConfig, Shapes, Window

SIZES = [
    {},
    {"n_layers": 2, "state_size": 16},
    {"n_layers": 2, "state_size": 16, "hidden_size": 64},
]


def calibrated(
    config: NetworkConfig, batch: int, shapes: Shapes, device: str = "cpu"
) -> tuple[Network, Window, torch.Tensor]:
    """A network, and a batch of noisy waves that it is calibrated on, with the batch's targets.

    Args:
        config: The network's.
        batch: How many windows there are.
        shapes: Their sizes.
        device: Where all three lie.
    """
    span = torch.arange(shapes.input_size + shapes.horizon)
    y = torch.sin(span * torch.pi / 12) + torch.randn(batch, shapes.series, len(span))
    values, target = y.split([shapes.input_size, shapes.horizon], -1)
    network, values = config.build(shapes).to(device), values.to(device)
    network.periods.values = (min(24, shapes.input_size // 2),)
    return network, Window(values, values.isfinite()), target.to(device)


def training_step(
    network: Network, window: Window, target: torch.Tensor, compiler: str | None = None
) -> Step:
    """A forecast, its absolute error's gradient, and an update.

    Args:
        network: What trains.
        window: Its input.
        target: What it should forecast.
        compiler: A back end of `torch.compile`, or None to run eagerly.
    """
    optimizer = torch.optim.AdamW(network.parameters(), fused=True, capturable=target.is_cuda)
    model = torch.compile(network, fullgraph=True, backend=compiler) if compiler else network

    def step() -> None:
        optimizer.zero_grad()
        forecast = model(window)
        (forecast.location - target).abs().mean().backward()
        optimizer.step()

    return step


def main() -> None:
    from benchmarks.variants import VARIANTS  # the GPU benchmark runs without mambapy

    rows = [["Arguments", "KOSS, ms", "On Mamba blocks", "Without blocks", "Step", "Blocks alone"]]
    for sizes in SIZES:
        parts = [calibrated(KOSSConfig(**sizes), 12, Shapes(336, 96)) for _ in range(3)]
        VARIANTS["Mamba"](parts[1][0].forecaster)
        VARIANTS["no block"](parts[2][0].forecaster)
        ours, mamba, rest = seconds(*(training_step(*part) for part in parts), rounds=15)
        label = ", ".join(f"`{name}={size}`" for name, size in sizes.items()) or "Defaults"
        ratios = mamba / ours, (mamba - rest) / (ours - rest)
        times = (f"{1e3 * taken:.0f}" for taken in (ours, mamba, rest))
        rows.append([label, *times, *(f"{ratio:.1f}x" for ratio in ratios)])
    print(markdown(rows))


if __name__ == "__main__":
    main()
