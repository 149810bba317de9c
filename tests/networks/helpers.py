import torch

from koss_plugins.networks import Shapes, Window
from koss_plugins.networks.rows import Rows

INPUT_SIZE, HORIZON = 30, 5


def random_window(batch=2, series=3, dtype=torch.float32, device="cpu", seed=0):
    """A window with gaps and every kind of covariate, and the shapes that go with it."""
    torch.manual_seed(seed)

    def normal(*shape):
        return torch.randn(batch, series, *shape, dtype=dtype).to(device)

    window = Window(
        values=normal(INPUT_SIZE),
        mask=normal(INPUT_SIZE) > -1,
        past=normal(1, INPUT_SIZE),
        future=normal(2, INPUT_SIZE + HORIZON),
        static=normal(2),
    )
    return window, Shapes(INPUT_SIZE, HORIZON, 1, 2, 2, extras=2, series=series)


def shaken(config, shapes, window):
    """A calibrated network in which no weight is left at a value that would hide a term."""
    network = config.build(shapes).to(window.values)
    network.periods.values, network.window_map.percent.values = (3, 9), (30, 50)
    network.look_at(window, shapes.series)
    network.drivers.calibrate(Rows.of(window))
    network.drivers.regression.strength.fill_(30)
    network.drivers.regression.pooled.fill_(0.1)
    network.bounds.patience.values = (3, 2)
    if network.extrapolation is not None:
        network.extrapolation.share.fill_(0.5)
    with torch.no_grad():
        for weight in network.parameters():
            weight += 0.05 * torch.randn_like(weight)
    return network.eval()


def gradients(network, window):
    forecast = network(window)
    loss = sum(part.float().square().mean() for part in forecast[:3])
    return torch.autograd.grad(loss, [p for p in network.parameters() if p.requires_grad])
