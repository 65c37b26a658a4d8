import pytest

from serrate.ops import calling


@pytest.fixture(params=["reference", "cpu"])
def backend(request, monkeypatch):
    """The back end that float32 tensors on the CPU go to."""
    if request.param == "reference":
        monkeypatch.setattr(calling, "_package", lambda *_: "reference")
    return request.param
