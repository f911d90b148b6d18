"""Builds the C++ operators that DeepSpeed compiles on first use, and says what is missing if it cannot."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import deepspeed
from deepspeed.ops import op_builder
from filelock import FileLock
from torch.utils.cpp_extension import _get_build_directory

from megatrain.errors import Unsupported, first_line


def build_operators(system: str, has_gpu: bool) -> None:
    builders = [op_builder.CPUAdamBuilder() if system != "reflow" else op_builder.ReflowCPUAdamBuilder()]
    if has_gpu:
        builders.append(op_builder.PinMemoryBuilder())
    else:  # DeepSpeed would build an operator that only serves inference across processes
        deepspeed.ops.__compatible_ops__[op_builder.ShareMemCommBuilder.NAME] = False
    if system == "infinity":
        builders.append(op_builder.AsyncIOBuilder())
        if not builders[-1].is_compatible(verbose=False):
            raise Unsupported("ZeRO-Infinity needs libaio, which is missing. On Debian, install libaio-dev.")
    with ThreadPoolExecutor() as pool:  # side by side, since each takes up to a minute
        list(pool.map(_build, builders))


def _build(builder: Any) -> None:
    folder = Path(_get_build_directory(builder.name, verbose=False))
    with FileLock(folder / "megatrain.lock"):
        # A run that was killed while building leaves PyTorch's lock file, on which the next would wait for ever.
        (folder / "lock").unlink(missing_ok=True)
        if not any(folder.glob("*.so")):
            print(f"Building DeepSpeed's operator {builder.name}. This takes a minute or two, once.", flush=True)
        try:
            builder.load(verbose=False)
        except Exception as error:  # DeepSpeed raises plain Exceptions too
            raise Unsupported(
                f"DeepSpeed cannot build its operator {builder.name}, for which it needs g++, and with a GPU the CUDA "
                f"toolkit: {first_line(error)[:300]}"
            ) from error
