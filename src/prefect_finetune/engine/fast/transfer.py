"""Moving small tensors to and from a GPU without making the host wait for it."""

from typing import Any

import torch
from numpy.typing import NDArray


def send(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy to the device from pinned memory, so that the host prepares the next batch while the GPU works."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Readout:
    """A few numbers on their way to the host."""

    def __init__(self, values: torch.Tensor) -> None:
        self._values = values.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def wait(self) -> list[float]:
        if self._arrived:
            self._arrived.synchronize()
        return self._values.tolist()
