"""The CUDA streams and their events. On a CPU every copy in memory is immediate, and has no event."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from megatrain.hardware.lanes import DOWNLOAD, UPLOAD
from megatrain.hardware.timeline import Timeline
from megatrain.runtime.disk_copies import DiskCopies, Pending
from megatrain.state.disk import DiskArray

Event = torch.cuda.Event | Pending | None


class Streams:
    """Arithmetic runs on the caller's current stream. Uploads, urgent uploads and downloads have a stream each.

    A copy's `name` is for the timeline.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.timeline = Timeline(device)
        self._cuda = device.type == "cuda"
        self._uploads = torch.cuda.Stream(device) if self._cuda else None
        self._urgent_uploads = torch.cuda.Stream(device) if self._cuda else None
        self._downloads = torch.cuda.Stream(device) if self._cuda else None
        self._disk: DiskCopies | None = None

    def upload(
        self, target: Tensor, source: Tensor | DiskArray, *after: Event, name: str = "", urgent: bool = False
    ) -> Event:
        """An `urgent` one passes those that were queued before it, which may wait for a download to free their slot."""
        if isinstance(source, DiskArray):
            return self._disk_copies().copy(source, target, after, to_disk=False)
        stream = self._urgent_uploads if urgent else self._uploads
        return self._copy(stream, target, source, self._in_memory(after), (UPLOAD, name))

    def download(self, target: Tensor | DiskArray, source: Tensor, *after: Event, name: str = "") -> Event:
        if isinstance(target, DiskArray):
            return self._disk_copies().copy(target, source, after, to_disk=True)
        return self._copy(self._downloads, target, source, self._in_memory(after), (DOWNLOAD, name))

    def after_upload(self, work: Callable[[], None], upload: Event, name: str) -> Event:
        """Queue `work` on the stream of the uploads."""
        self._in_memory((upload,))
        return self._queue(self._uploads, work, (UPLOAD, name), "other ranks")

    def computed(self) -> Event:
        """An event that fires when the arithmetic queued so far is done."""
        return torch.cuda.current_stream(self.device).record_event() if self._cuda else None

    def compute_after(self, event: Event) -> None:
        for each in self._in_memory((event,)):
            with self.timeline.waiting("a copy"):
                torch.cuda.current_stream(self.device).wait_event(each)

    def drain(self) -> None:
        try:
            if self._disk:
                with self.timeline.waiting("the disk"):
                    self._disk.drain()
        finally:
            self._drain_streams()

    def close(self) -> None:
        if self._disk:
            self._disk.close()

    def _disk_copies(self) -> DiskCopies:
        """Their buffers are made on first use, since most state on disk never goes to the device."""
        self._disk = self._disk or DiskCopies(self.device)
        return self._disk

    def _in_memory(self, events: tuple[Event, ...]) -> tuple[torch.cuda.Event, ...]:
        """Wait here for the copies to and from disk, and return the events that a stream can wait for."""
        for event in events:
            if isinstance(event, Pending):
                with self.timeline.waiting("the disk"):
                    event.synchronize()
        return tuple(event for event in events if not isinstance(event, Pending | None))

    def _drain_streams(self) -> None:
        if self._cuda:
            with torch.cuda.device(self.device):
                with self.timeline.waiting("the last copies"):
                    torch.cuda.synchronize()
                self.timeline.synchronise()

    def _copy(
        self,
        stream: torch.cuda.Stream | None,
        target: Tensor,
        source: Tensor,
        after: tuple[torch.cuda.Event, ...],
        label: tuple[str, str],
    ) -> Event:
        if stream is not None:
            for event in after:
                stream.wait_event(event)
        return self._queue(stream, partial(target.copy_, source, non_blocking=self._cuda), label, "a copy")

    def _queue(
        self, stream: torch.cuda.Stream | None, work: Callable[[], object], label: tuple[str, str], awaited: str
    ) -> Event:
        """Without a stream, the arithmetic waits for the work."""
        if stream is None:
            with self.timeline.waiting(awaited), self.timeline.working(*label):
                work()
            return None
        with torch.cuda.stream(stream), self.timeline.working(*label):
            work()
        return stream.record_event()
