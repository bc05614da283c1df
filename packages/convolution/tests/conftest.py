import pytest

from tileops.core.accuracy import without_tf32


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _in_full_precision():
    with without_tf32():
        yield
