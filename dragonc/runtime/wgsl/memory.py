"""A tensor's buffers on a WebGPU device, and the pool that they come from."""

from collections import deque
from collections.abc import Iterator
from typing import TypeAlias

import wgpu

from dragonc.errors import TargetError

# A tensor above the device's largest buffer lies in several, of which all but the last have the same size.
Memory: TypeAlias = tuple[wgpu.GPUBuffer, ...]

_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_SMALLEST_BUFFER = 256
_MOST_IDLE_BYTES = 2**29


def locate(memory: Memory, offset: int) -> tuple[wgpu.GPUBuffer, int]:
    """Return the buffer that holds a byte, and the byte's offset in it."""
    number, within = divmod(offset, memory[0].size)
    return memory[number], within


def spans(memory: Memory, offset: int, size: int) -> Iterator[tuple[wgpu.GPUBuffer, int, int, int]]:
    """Cut a range at the ends of buffers. Yield each part's buffer, offset there, offset in the range and size."""
    done = 0
    while done < size:
        buffer, within = locate(memory, offset + done)
        part = min(size - done, buffer.size - within)
        yield buffer, within, done, part
        done += part


class Pool:
    """Idle buffers, by size. The queue runs in order, so a buffer is free as soon as its last use has been encoded.

    `largest` is a multiple of the size of a binding, so that no binding straddles two buffers.
    """

    def __init__(self, device: wgpu.GPUDevice, largest: int) -> None:
        self._device, self.largest = device, largest
        self._idle: dict[int, list[wgpu.GPUBuffer]] = {}
        # The garbage collector may give a buffer back at any moment, so that only appends to this.
        self._returned: deque[wgpu.GPUBuffer] = deque()
        self._wanted: set[int] = set()
        self.bytes = 0

    def take(self, size: int) -> Memory:
        self._collect()
        if size <= self.largest:
            return (self._take_buffer(size),)
        return tuple(self._take_buffer(min(size - start, self.largest)) for start in range(0, size, self.largest))

    def _take_buffer(self, size: int) -> wgpu.GPUBuffer:
        # Sizes come in eight steps to a doubling, so that calls of varying length share buffers.
        grain = max(1 << size.bit_length() >> 4, _SMALLEST_BUFFER)
        size = min(max(-(-size // grain), 1) * grain, self.largest)
        self._wanted.add(size)
        if idle := self._idle.get(size):
            return idle.pop()
        try:
            buffer = self._device.create_buffer(size=size, usage=_USAGE)
        except wgpu.GPUError as error:
            raise TargetError(f"the WebGPU device has no room for another {size >> 20} MiB") from error
        self.bytes += size
        return buffer

    def give_back(self, memory: Memory) -> None:
        self._returned.extend(memory)

    def _collect(self) -> None:
        while self._returned:
            buffer = self._returned.popleft()
            self._idle.setdefault(buffer.size, []).append(buffer)

    def trim(self) -> bool:
        """If too much lies idle, free the sizes that nothing has asked for since the last trim."""
        self._collect()
        wanted, self._wanted = self._wanted, set()
        if sum(size * len(idle) for size, idle in self._idle.items()) <= _MOST_IDLE_BYTES:
            return False
        stale = [buffer for size in list(self._idle) if size not in wanted for buffer in self._idle.pop(size)]
        for buffer in stale:
            self.bytes -= buffer.size
            buffer.destroy()
        return bool(stale)
