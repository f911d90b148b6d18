"""PyTorch FSDP2 with weights, gradients and the optimizer offloaded to the CPU."""

from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from megatrain.baselines.native import TorchOptimizer
from megatrain.baselines.plain import PlainModel, Setup
from megatrain.baselines.process_group import join_alone
from megatrain.baselines.sizing import free_gpu_bytes, micro_batch_size, token_bytes
from megatrain.batch import Batch
from megatrain.system import StepResult


class Fsdp:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._model = model = PlainModel(setup, torch.float32)
        decoder, size = model.decoder, model.decoder.size()
        # The root's weights, and its gradient in two precisions; the same for two layers.
        spare_bytes = free_gpu_bytes(setup) - 8 * (size.embedding + (size.head or 0) + 2 * max(size.layers))
        per_token = token_bytes(setup, size, recomputes=True, fused_loss=False, residual_bytes=setup.dtype.itemsize)
        self._rows = micro_batch_size(setup, spare_bytes, per_token)
        # Sending every micro-batch's gradient to the CPU and adding it there is several times slower.
        self._sums_on_gpu = self._rows < setup.settings.batch_size and (
            not setup.has_gpu or 4 * decoder.parameters < spare_bytes / 2
        )
        if self._sums_on_gpu:
            self._rows = micro_batch_size(setup, spare_bytes - 4 * sum(size.layers), per_token)

        join_alone("cpu:gloo,cuda:nccl" if setup.has_gpu else "gloo")
        options: dict[str, Any] = {
            "mesh": init_device_mesh(setup.device.type, (1,)),
            "mp_policy": MixedPrecisionPolicy(param_dtype=setup.dtype, reduce_dtype=torch.float32),
            "offload_policy": CPUOffloadPolicy(pin_memory=setup.has_gpu),
        }
        model.recompute_layers()
        for unit, _ in model.load():
            if unit in decoder.layers:
                fully_shard(decoder.templates[decoder.layers.index(unit)], **options)
        fully_shard(model.module, **options)
        self._optimizer = TorchOptimizer(model, setup)

    def step(self, batch: Batch, lr: float) -> StepResult:
        module = self._model.module
        total = torch.zeros((), device=self._setup.device)
        for inputs, share, last in self._model.micro_batches(batch, self._rows):
            module.set_requires_gradient_sync(last or not self._sums_on_gpu)
            loss = module(**inputs).loss * share
            loss.backward()
            total += loss.detach()
        return self._optimizer.step(total, lr)

    def evaluate(self, batch: Batch) -> float:
        loss = self._model.evaluate(self._model.module, batch, self._rows)
        self._model.module.reshard()  # only a backward pass would do it
        return loss

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        return (
            (name, cast(DTensor, parameter).to_local().detach()) for name, parameter in self._model.named_parameters()
        )

    def flush(self) -> None:
        """The update runs on the CPU, inside `step`."""

    def describe(self) -> dict[str, Any]:
        return {"micro_batch_size": self._rows, "sums_gradients_on_gpu": self._sums_on_gpu}
