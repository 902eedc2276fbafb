"""Times of work on a CUDA device."""

from collections.abc import Callable
from statistics import median

_PROFILED_CALLS = 10


def median_milliseconds(step: Callable[[], object]) -> float:
    """Each call starts with a cold L2 cache."""
    from triton.testing import do_bench

    return float(do_bench(step, return_mode="median"))


def kernel_milliseconds(step: Callable[[], object]) -> list[tuple[str, float]]:
    """Return each kernel that `step` launches, in order, with the median over calls of its total time in a call."""
    import torch
    from torch.autograd import DeviceType
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        for _ in range(_PROFILED_CALLS):
            step()
        torch.cuda.synchronize()
    launches: dict[str, list[float]] = {}
    for event in sorted(recorded.events() or (), key=lambda event: event.time_range.start):
        if event.device_type == DeviceType.CUDA:
            launches.setdefault(event.name, []).append(event.time_range.elapsed_us() / 1000)

    def per_call(times: list[float]) -> float:
        count = max(round(len(times) / _PROFILED_CALLS), 1)
        return median(sum(times[start : start + count]) for start in range(0, len(times), count))

    return [(name, per_call(times)) for name, times in launches.items()]
