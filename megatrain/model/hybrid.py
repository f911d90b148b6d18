"""The kernels of linear attention, state-space and convolution layers.

transformers has plain PyTorch for each, and calls another package's GPU kernel instead wherever that is installed,
whatever the device. On anything but a GPU's tensors those kernels fault, and in fp32 they are not exact.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import nn
from transformers.integrations import hub_kernels

from megatrain.model.hooks import replaced, require_hook
from megatrain.model.scans import own_scans

# Without these, a scan is a Python loop over a row's chunks. A missing convolution costs little.
_SCANS = {"flash-linear-attention": "fla-core", "mamba_ssm": "mamba-ssm"}


@dataclass
class Calls:
    """The kernels that a model calls."""

    missing_scans: set[str] = field(default_factory=set)  # by their packages
    has_installed: bool = False

    def slow_path(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why its layers run in plain PyTorch, if they do."""
        opening = "This model's linear attention or state-space layers run in plain PyTorch, which is exact but slow."
        if self.missing_scans:
            return (
                f"{opening} Install {' and '.join(sorted(self.missing_scans))} for kernels that run on a GPU in bf16."
            )
        if self.has_installed and not _suits_kernels(device, dtype):
            return f"{opening} The installed kernels need a GPU and bf16."
        return None


@contextmanager
def suitable_kernels(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Even a kernel that suits must be asked for: PyTorch 2.11's compiler claims to be exporting whatever it traces."""
    suits = _suits_kernels(device, dtype)
    with _in_plain_pytorch(_never if suits else _always), own_scans(with_kernels=suits):
        yield


@contextmanager
def noting_calls() -> Iterator[Calls]:
    """Meanwhile, everything runs in plain PyTorch."""
    _check_switch()
    with _noting_calls() as calls, own_scans(with_kernels=False):
        yield calls


@cache
def _check_switch() -> None:
    """Bind a kernel that is installed and one that is missing, as a model would, and see that both are noticed."""

    def plain(number: int) -> str:
        return "plain"

    bind = hub_kernels.use_kernel_func_from_hub_with_fallback
    installed, missing = bind("neg", "operator")(plain), bind("no_such_kernel", "mamba_ssm")(plain)
    with _noting_calls() as calls:
        results = [installed(1), missing(1)]
    with _in_plain_pytorch(_never):
        results.append(installed(1))
    works = results == ["plain", "plain", -1] and calls == Calls({"mamba-ssm"}, has_installed=True)
    require_hook(works, "how it chooses between a kernel and plain PyTorch")


@contextmanager
def _noting_calls() -> Iterator[Calls]:
    calls = Calls()

    def note_missing(message: str) -> None:
        calls.missing_scans.update(_SCANS[name] for name in re.findall("`(.+?)`", message) if name in _SCANS)

    def note_installed() -> bool:
        calls.has_installed = True
        return True

    with replaced(hub_kernels.logger, "warning_once", note_missing), _in_plain_pytorch(note_installed):
        yield calls


@contextmanager
def short_chunks(layers: nn.Module) -> Iterator[None]:
    """A scan pads a row to a whole chunk. For Mamba-2 in plain PyTorch, the usual one takes many gigabytes."""
    with ExitStack() as stack:
        for module in layers.modules():
            if vars(module).get("chunk_size"):
                stack.enter_context(replaced(module, "chunk_size", 2))
        yield


def _suits_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16


def _in_plain_pytorch(agree: Callable[[], bool]) -> AbstractContextManager[Any]:
    """transformers passes over an installed kernel while it thinks that a model is being exported."""
    return replaced(hub_kernels, "is_torchdynamo_exporting", agree)


def _always() -> bool:
    return True


def _never() -> bool:
    return False
