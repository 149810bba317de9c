"""Taking a fitted model to production: as a file that needs no host, or as a stream."""

from koss_plugins.deploy.exporting import export
from koss_plugins.deploy.stream import Estimate, Stream

__all__ = ["Estimate", "Stream", "export"]
