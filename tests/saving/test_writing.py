import hashlib
import os
import threading
import time
import weakref

import pytest
import torch
from safetensors.torch import load_file

from megatrain.saving import writing
from megatrain.saving.writing import Writer


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_of_any_type_and_layout_are_read_back_by_the_library(tmp_path, monkeypatch, device):
    monkeypatch.setattr(writing, "PIECE_BYTES", 64)
    values = torch.rand(3, 7, 11, device=device) * 100
    tensors = {str(dtype): values.cpu().to(dtype).to(device) for dtype in writing._KINDS}
    tensors |= {"turned": values.permute(0, 2, 1), "column": values[0, :, 3], "one": values[0, :1, 3]}
    tensors |= {"scalar": values[1, 2, 3], "empty": values[:0], "repeated": values[0, 0].expand(40, 11)}
    with Writer(hashes=True) as writer:
        writer.write(tmp_path / "file", dict(tensors))
    read = load_file(tmp_path / "file")
    assert read.keys() == tensors.keys()
    for key, tensor in tensors.items():
        assert (read[key].dtype, read[key].tolist()) == (tensor.dtype, tensor.tolist())
    assert writer.checksums == {"file": hashlib.sha256((tmp_path / "file").read_bytes()).hexdigest()}


def test_a_large_tensor_is_written_without_a_copy_of_it(monkeypatch):
    monkeypatch.setattr(writing, "PIECE_BYTES", 1000)
    large = torch.randn(2, 64, 128)
    assert max(map(len, writing._pieces(large.permute(0, 2, 1)))) <= 1000  # as a transposing conversion leaves it
    assert next(writing._pieces(large)).obj.ctypes.data == large.data_ptr()


def test_files_are_synced_side_by_side_and_all_before_the_end(tmp_path, monkeypatch):
    together, synced = threading.Barrier(4, timeout=20), []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((together.wait(), os.fstat(descriptor).st_size)))
    with Writer() as writer:
        for number in range(12):
            writer.write(tmp_path / str(number), {"a": torch.ones(5)})
    assert [size for _, size in synced] == [(tmp_path / "0").stat().st_size] * 12


@pytest.mark.parametrize(("all_bytes", "most_waiting"), [(10**9, 2), (4800, 1)])
def test_a_slow_disk_holds_up_the_making_of_tensors(tmp_path, monkeypatch, all_bytes, most_waiting):
    def slowly(tensor):
        time.sleep(0.01)
        yield b""

    monkeypatch.setattr(writing, "WAITING_BYTES", 800)
    monkeypatch.setattr(writing, "_pieces", slowly)
    made = []
    with Writer(all_bytes=all_bytes) as writer:
        for number in range(12):
            part = {"a": torch.ones(100)}
            made.append(weakref.ref(part["a"].untyped_storage()))
            writer.write(tmp_path / str(number), part)
            assert sum(storage() is not None for storage in made) <= most_waiting


def test_a_failure_in_a_thread_ends_the_writing_early(tmp_path):
    numbers = iter(range(100))

    def write():
        with Writer() as writer:
            for number in numbers:
                writer.write(tmp_path / "missing" / str(number), {"a": torch.ones(5)})

    with pytest.raises(FileNotFoundError):
        write()
    assert next(numbers) <= writing.THREADS
