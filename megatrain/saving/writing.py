"""Writes safetensors files on a few threads, so that making, hashing, writing and syncing them overlap.

The library's own writer would bring a whole file to the host first, and its checksum would need a second read.
"""

import hashlib
import json
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from megatrain.errors import Unsupported
from megatrain.hardware.threads import bind_thread

THREADS = 8  # A disk needs about four streams, and a thread spends half of its time on copying and hashing.
WAITING_BYTES = 2**29  # the most that tensors may take while they wait to be written, beside those of the latest file
PIECE_BYTES = 2**22  # copied from a GPU, hashed and written at once

_KINDS = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class Writer:
    """Use it in a `with`. When that ends, every file would survive a power cut, or the first failure is raised."""

    def __init__(self, metadata: dict[str, str] | None = None, hashes: bool = False, all_bytes: int = 2**62) -> None:
        """Where `all_bytes` tells that little is to be written, less of it may wait in memory."""
        self._most_waiting_bytes = min(WAITING_BYTES, all_bytes // THREADS)
        self.checksums: dict[str, str | None] = {}  # with `hashes`, each file's SHA-256, once the `with` has ended
        self._metadata, self._hashes = metadata, hashes
        self._pool = ThreadPoolExecutor(THREADS, "writer")
        self._files: dict[str, Future[str | None]] = {}
        self._changed = threading.Condition()
        self._waiting_bytes = self._unfinished = 0
        self._failure: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._pool.shutdown()  # The caller may remove the folder next, so no thread may still be writing.
        if kind is None:
            self.checksums = {name: file.result() for name, file in self._files.items()}

    def write(self, path: Path, tensors: dict[str, Tensor]) -> None:
        """Take the tensors out of the dictionary, and return once there is room for more.

        They may be on any device, and must not change until the `with` ends.
        """
        # With the widest elements first, every tensor is aligned in the file.
        keys = sorted(tensors, key=lambda key: -tensors[key].element_size())
        header = _header({key: tensors[key] for key in keys}, self._metadata)
        for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()  # another thread would not wait for this stream
        size_bytes = sum(tensor.nbytes for tensor in tensors.values())
        with self._changed:
            taken = [tensors.pop(key).detach() for key in keys]
            self._files[path.name] = self._pool.submit(self._write, path, header, taken, size_bytes)
            self._waiting_bytes += size_bytes
            self._unfinished += 1
            self._changed.wait_for(self._has_room)
        if self._failure:
            raise self._failure

    def _has_room(self) -> bool:
        return self._waiting_bytes <= self._most_waiting_bytes and self._unfinished < THREADS

    def _write(self, path: Path, header: bytes, tensors: list[Tensor], size_bytes: int) -> str | None:
        digest = hashlib.sha256(header)
        try:
            with path.open("wb") as file:
                file.write(header)
                while tensors:
                    for piece in _pieces(tensors.pop(0)):
                        file.write(piece)
                        if self._hashes:
                            digest.update(piece)
                        del piece  # it may be a view that keeps the whole tensor
                self._release(size_bytes, files=0)
                size_bytes = 0
                file.flush()
                os.fsync(file.fileno())
        except BaseException as error:
            self._failure = self._failure or error
            raise
        finally:
            self._release(size_bytes, files=1)
        return digest.hexdigest() if self._hashes else None

    def _release(self, size_bytes: int, files: int) -> None:
        with self._changed:
            self._waiting_bytes -= size_bytes
            self._unfinished -= files
            self._changed.notify()


def _header(tensors: dict[str, Tensor], metadata: dict[str, str] | None) -> bytes:
    described: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for key, tensor in tensors.items():
        if tensor.dtype not in _KINDS:
            raise Unsupported(f"{key} cannot be saved, because it is a tensor of {tensor.dtype}.")
        start, end = end, end + tensor.nbytes
        described[key] = {"dtype": _KINDS[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(described, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _pieces(tensor: Tensor) -> Iterator[memoryview]:
    """The tensor's bytes in order. A contiguous tensor on the host is not copied."""
    bind_thread(tensor.device)
    if tensor.is_contiguous():
        tensor = tensor.as_strided([tensor.numel()], [1])
    if tensor.nbytes > PIECE_BYTES and len(tensor) == 1:
        yield from _pieces(tensor[0])
    elif tensor.nbytes > PIECE_BYTES:
        for piece in tensor.split(max(1, PIECE_BYTES * len(tensor) // tensor.nbytes)):
            yield from _pieces(piece)
    elif tensor.nbytes:
        yield tensor.contiguous().cpu().view(-1).view(torch.uint8).numpy().data
