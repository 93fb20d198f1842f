import pytest

from tests.losses.cases import PATHS, taking


@pytest.fixture(params=PATHS)
def path(request):
    """Run a test down each way of masking."""
    with taking(request.param):
        yield request.param
