"""Host-GPU copies that do not wait for the GPU's other queued work, as a copy of pageable memory may."""

import torch
from torch import Tensor


def upload(values: Tensor, to: Tensor) -> Tensor:
    """Copy `values` into `to`. They may be changed at once: torch keeps a pinned copy until the GPU has read it."""
    return to.copy_(values.pin_memory(), non_blocking=True) if to.is_cuda else to.copy_(values)


class Download:
    """An asynchronous copy to the host of what `values` hold at this point in the current stream."""

    def __init__(self, values: Tensor) -> None:
        self.on_device = self._host = values.clone()
        self._done = None
        if values.is_cuda:
            self._host = self.on_device.to("cpu", non_blocking=True)  # Into pinned memory.
            self._done = torch.cuda.current_stream(values.device).record_event()

    def wait(self) -> list[int]:
        if self._done is not None:
            self._done.synchronize()
        return self._host.tolist()
