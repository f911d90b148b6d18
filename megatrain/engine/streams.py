"""The three CUDA streams and their events. On a CPU every copy is immediate, and there are no events."""

import torch
from torch import Tensor

Event = torch.cuda.Event | None


class Streams:
    """Arithmetic runs on the caller's current stream. Uploads and downloads have a stream each."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._cuda = device.type == "cuda"
        self._uploads = torch.cuda.Stream(device) if self._cuda else None
        self._downloads = torch.cuda.Stream(device) if self._cuda else None

    def upload(self, target: Tensor, source: Tensor, *after: Event) -> Event:
        return self._copy(self._uploads, target, source, after)

    def download(self, target: Tensor, source: Tensor, *after: Event) -> Event:
        return self._copy(self._downloads, target, source, after)

    def computed(self) -> Event:
        """An event that fires when the arithmetic queued so far is done."""
        return torch.cuda.current_stream(self.device).record_event() if self._cuda else None

    def compute_after(self, event: Event) -> None:
        if event is not None:
            torch.cuda.current_stream(self.device).wait_event(event)

    def drain(self) -> None:
        if self._cuda:
            torch.cuda.synchronize(self.device)

    def _copy(
        self, stream: torch.cuda.Stream | None, target: Tensor, source: Tensor, after: tuple[Event, ...]
    ) -> Event:
        if stream is None:
            target.copy_(source)
            return None
        for event in after:
            if event is not None:
                stream.wait_event(event)
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        return stream.record_event()
