import pytest

import koss_plugins


@pytest.fixture(params=["KOSSModel", "TimeProModel"], scope="session")
def cls(request):
    """Each Darts model class."""
    return getattr(koss_plugins, request.param)


@pytest.fixture(scope="session")
def fitted(cls):
    """A model of the first 240 steps of `waves()`, which tests may use but not change."""
    from tests.darts.helpers import model, waves

    return model(cls).fit(waves()[:240])
