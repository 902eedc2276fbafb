"""Records calls once, and replays them as one submission."""

from collections.abc import Callable
from typing import Generic, TypeVar

from dragonc.runtime.wgsl.device import Capture, WebGpuDevice, current_device

T = TypeVar("T")


class Recording(Generic[T]):
    """Calls with their buffers and bind groups. It keeps every array that they use alive."""

    def __init__(self, device: WebGpuDevice, capture: Capture, results: T) -> None:
        self._device, self._capture, self._results = device, capture, results
        self._encoded = device.encoded(capture.commands)

    def replay(self) -> T:
        """Run the calls again on their arrays' present contents, without waiting.

        Return what the recorded function returned. Its arrays are the same each time, with new contents.
        """
        device, capture = self._device, self._capture
        with device.lock:
            device.refuse_while_recording("replay()")
            device.submit(self._encoded)
            # WebGPU runs a command buffer only once. The next is encoded now, while the device is busy.
            self._encoded = device.encoded(capture.commands)
            if capture.loop_alarm is not None:
                device.check_loop_alarm("replay()", capture.loop_alarm)
        return self._results


def record(function: Callable[[], T]) -> Recording[T]:
    """Call `function` once, and keep its calls on the target "wgsl" for `replay()` instead of running them.

    Numbers and NumPy arrays are fixed as they are now. Pass what changes as a DeviceArray, and `write` to that.
    """
    device = current_device()
    with device.capturing() as capture:
        results = function()
        return Recording(device, capture, results)
