import pytest

import koss_plugins


@pytest.fixture(params=["KOSS", "TimePro"])
def cls(request):
    """Each NeuralForecast model class."""
    return getattr(koss_plugins, request.param)
