"""Makes it an error for the host to wait for a CUDA device."""

from contextlib import contextmanager

import torch


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
