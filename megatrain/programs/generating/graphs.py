"""Replays a step as a CUDA graph. Python takes longer to queue a step's kernels than the GPU takes to run them."""

import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

_ALIGNMENT = 16  # rows
_MOST_UNHALVED = 128  # with no more rows, a step takes the time of reading the weights anyway


class Replayed:
    """`step` takes an array with a column for each row. Running it twice on one array must change nothing more."""

    def __init__(self, step: Callable[[Tensor], Tensor], usual_rows: int, most_rows: int, device: torch.device) -> None:
        self._step, self._device = step, device
        self._usual_columns, self._most_columns = padded_rows(usual_rows), padded_rows(most_rows)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._input = self._output = torch.empty(0)
        self._can_capture = True

    def columns_for(self, rows: int) -> int:
        """Each width needs a graph of its own, so there are only a few."""
        columns = self._usual_columns
        while columns < rows:
            columns = min(self._most_columns, padded_rows(columns * 3 // 2))
        while columns > _MOST_UNHALVED and (half := padded_rows(columns // 2)) >= rows:
            columns = half
        return columns

    def __call__(self, array: Tensor) -> Tensor:
        """The result is valid until the next call."""
        if self._can_capture and array.shape != self._input.shape:
            self._capture(array)
        if self._graph is None:
            return self._step(array.to(self._device))
        self._input.copy_(array)
        self._graph.replay()
        return self._output

    def _capture(self, array: Tensor) -> None:
        """Only one graph exists at a time, so the step's temporaries are held only once."""
        self._graph, self._output, self._input = None, torch.empty(0), array.to(self._device)
        stream = _capturing_stream(self._device)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        with torch.cuda.stream(stream):
            self._step(self._input)  # compiles, tunes and makes workspaces, none of which may happen in a graph
            self._can_capture = not self._waits_for_gpu()
        torch.cuda.synchronize()
        if self._can_capture:
            graph = torch.cuda.CUDAGraph()
            # Other threads, such as NCCL's watchdog, may go on using CUDA meanwhile.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._output = self._step(self._input)
            self._graph = graph

    def _waits_for_gpu(self) -> bool:
        """Whether Python reads a tensor's value during the step, as rotary tables that grow with the row do."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode("error")
            try:
                self._step(self._input)
            except RuntimeError as error:
                if "synchronizing" not in str(error):
                    raise
                return True
            finally:
                torch.cuda.set_sync_debug_mode(before)
        return False


def padded_rows(rows: int) -> int:
    return -(-rows // _ALIGNMENT) * _ALIGNMENT


@cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all calls, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)
