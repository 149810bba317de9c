"""What every plot needs."""

from typing import TYPE_CHECKING

from koss_plugins._extras import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> "Figure":
    """A figure that pyplot doesn't hold on to."""
    require("matplotlib", "plot")
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def literal(name: object) -> str:
    """Matplotlib would take what lies between two dollar signs for a formula."""
    return str(name).replace("$", r"\$")
