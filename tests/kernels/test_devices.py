"""Cards that are counted and yet cannot be used, as torch reports them."""

import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from serrate.distributed.launch import process_group
from serrate.errors import SerrateError
from serrate.kernels import backend_for, devices
from serrate.kernels.devices import device_named


def old_driver():
    warnings.warn("CUDA initialization: The NVIDIA driver is too old", stacklevel=1)
    return False


@pytest.fixture
def card(monkeypatch):
    """One that works, until a test changes it."""
    facts = SimpleNamespace(name="Tesla P100", major=9, minor=0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_100", "compute_100"])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: facts)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: pytest.fail("this opens a context"))
    caches = devices._driver_fault, devices._say_once, devices.has_triton, backend_for
    for cached in caches:
        cached.cache_clear()
    yield facts
    for cached in caches:
        cached.cache_clear()


def test_a_process_that_may_only_wait_for_workers_leaves_the_card_alone(card):
    with process_group() as device:
        assert device == torch.device("cuda:0")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("driver", "driver is too old"), ("card", "newer cards than the Tesla"), ("few", "sees 1")],
)
def test_auto_takes_the_cpu_and_says_why_once_and_cuda_is_refused(
    card, fault, cause, monkeypatch, caplog
):
    card.major, workers = 6 if fault == "card" else 9, 2 if fault == "few" else 1
    if fault == "driver":
        monkeypatch.setattr(torch.cuda, "is_available", old_driver)
    assert [device_named("auto", workers).type for _ in range(2)] == ["cpu", "cpu"]
    assert len(caplog.messages) == 1 and cause in caplog.text
    with pytest.raises(SerrateError, match=cause):
        device_named("cuda", workers)


def test_a_triton_that_cannot_start_leaves_the_card_to_plain_torch(card, monkeypatch, caplog):
    class Driver:
        @property
        def active(self):
            raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setitem(sys.modules, "triton.runtime", SimpleNamespace(driver=Driver()))
    assert backend_for(torch.device("cuda:0")).__name__ == "serrate.kernels.reference"
    assert "Failed to find C compiler" in caplog.text
