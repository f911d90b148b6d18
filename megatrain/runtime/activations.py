"""Activation offloading: checkpointed layers' inputs wait in host memory between forward and backward."""

from collections import defaultdict, deque

import torch
from torch import Tensor

from megatrain.hardware.host_memory import allocate_host
from megatrain.runtime.streams import Event, Streams

_Moving = tuple[Tensor, Event]  # a tensor, and the end of the copy that reads or fills it


class OffloadedInputs:
    """Inputs come back last layer first, and a layer's in the order in which they left.

    Each copy runs beside one micro-batch's arithmetic. GPU memory is taken and freed in the compute stream's order.
    """

    def __init__(self, size_bytes: int, streams: Streams) -> None:
        self._streams = streams
        self._blocks = [self._allocate(size_bytes)] if size_bytes else []  # a step above the plan's adds more
        self._block = self._used = 0
        self._stored: dict[int, deque[_Moving]] = defaultdict(deque)
        self._leaving: _Moving | None = None
        self._arriving: _Moving | None = None

    def reset(self) -> None:
        """No copy may be in flight."""
        self._stored.clear()
        self._leaving = self._arriving = None

    def put(self, layer: int, hidden: Tensor) -> None:
        self._let_go()
        place = self._place_for(hidden)
        stored = self._streams.download(place, hidden, self._streams.computed(), name=f"input of layer {layer}")
        self._stored[layer].append((place, stored))
        self._leaving = (hidden, stored)

    def take(self) -> Tensor:
        self._let_go()
        hidden, arrived = self._arriving or self._fetch()
        self._arriving = self._fetch() if self._stored else None
        self._streams.compute_after(arrived)  # or the layer would read memory that is still being filled
        return hidden

    def _place_for(self, hidden: Tensor) -> Tensor:
        if not self._stored:
            self._block = self._used = 0
        size = hidden.nbytes  # some models keep their hidden state in fp32 under bf16
        self._used += -self._used % hidden.itemsize
        while self._block < len(self._blocks) and self._used + size > len(self._blocks[self._block]):
            self._block, self._used = self._block + 1, 0
        if self._block == len(self._blocks):
            self._blocks.append(self._allocate(size))
        self._used += size
        return self._blocks[self._block][self._used - size : self._used].view(hidden.dtype).view(hidden.shape)

    def _allocate(self, size_bytes: int) -> Tensor:
        return allocate_host(size_bytes, self._streams.device.type == "cuda")

    def _let_go(self) -> None:
        if self._leaving:
            self._streams.compute_after(self._leaving[1])  # or its memory's next user would overwrite it too soon
            self._leaving = None

    def _fetch(self) -> _Moving:
        layer = max(self._stored)
        place, stored = self._stored[layer].popleft()
        if not self._stored[layer]:
            del self._stored[layer]
        hidden = torch.empty_like(place, device=self._streams.device)
        # Queued kernels may still use the memory that the allocator has just handed out again.
        after = (stored, self._streams.computed())
        return hidden, self._streams.upload(hidden, place, *after, name=f"input of layer {layer}", urgent=True)
