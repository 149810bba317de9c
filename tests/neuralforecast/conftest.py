import pytest

import koss_plugins


@pytest.fixture(params=koss_plugins.__all__)
def cls(request):
    """Each public model class."""
    return getattr(koss_plugins, request.param)
