import pytest

from lightning_ext.stats import _device, _host, _sample


@pytest.fixture(params=["sorting", "scaling", "accelerator"])
def path(request, monkeypatch):
    """Send even tiny CPU tensors down each way of counting, in several pieces."""
    if request.param == "scaling":
        monkeypatch.setattr(_host, "SMALL", 0)
        monkeypatch.setattr(_host, "CHUNK", 97)
    elif request.param == "accelerator":
        monkeypatch.setattr(_sample, "on_host", lambda tensor: False)
        monkeypatch.setattr(_device, "CHUNK", 97)
        monkeypatch.setattr(_device, "LANE", 10)
    return request.param
