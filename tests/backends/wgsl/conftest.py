from dataclasses import replace

import pytest

from dragonc.runtime.wgsl.device import current_device


@pytest.fixture
def limit(monkeypatch):
    """Gives the device other limits than it has."""
    device = current_device()
    return lambda **changes: monkeypatch.setattr(device, "limits", replace(device.limits, **changes))
