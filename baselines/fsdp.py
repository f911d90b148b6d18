"""PyTorch FSDP2 with weights, gradients and the optimizer offloaded to the CPU."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

from megatrain.baselines.native import TorchOptimizer
from megatrain.baselines.phases import Phases
from megatrain.baselines.plain import PlainModel, Setup
from megatrain.baselines.process_group import join_alone
from megatrain.baselines.sizing import size_baseline
from megatrain.baselines.tuning import tune
from megatrain.batch import Batch
from megatrain.config.schema import SystemConfig
from megatrain.hardware.timeline import Span
from megatrain.system import StepResult


class Fsdp:
    def __init__(self, setup: Setup, system: SystemConfig) -> None:
        self._setup = setup
        self._phases = Phases(setup.device)
        self._model = model = PlainModel(setup, torch.float32)
        decoder = model.decoder
        tune(model, setup, system)
        sizing = size_baseline(setup, decoder, system)
        self._uncheckpointed = sizing.uncheckpointed_layers
        self._rows, self._sums_on_gpu = sizing.rows, sizing.sums_on_gpu

        join_alone("cpu:gloo,cuda:nccl" if setup.has_gpu else "gloo")
        options: dict[str, Any] = {
            "mesh": init_device_mesh(setup.device.type, (setup.ranks.count,)),
            "mp_policy": MixedPrecisionPolicy(param_dtype=setup.dtype, reduce_dtype=torch.float32),
            "offload_policy": CPUOffloadPolicy(pin_memory=setup.has_gpu),
        }
        model.recompute_layers(self._uncheckpointed)
        for unit, _ in model.load():
            if unit in decoder.layers:
                fully_shard(decoder.templates[decoder.layers.index(unit)], **options)
        fully_shard(model.module, **options)
        self._optimizer = TorchOptimizer(model, setup)

    def step(self, batch: Batch, lr: float) -> StepResult:
        module = self._model.module
        total = torch.zeros((), device=self._setup.device)
        with self._phases.step():
            for inputs, share, last in self._model.micro_batches(batch, self._rows):
                module.set_requires_gradient_sync(last or not self._sums_on_gpu)
                with self._phases.passes():
                    loss = module(**inputs).loss * share
                    loss.backward()
                total += loss.detach()
            with self._phases.update():
                return self._optimizer.step(total, lr)

    def evaluate(self, batch: Batch) -> float:
        loss = self._model.evaluate(self._model.module, batch, self._rows)
        self._model.module.reshard()  # FSDP reshards the root by itself only in a backward pass
        return loss

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self._whole(parameter.detach())) for name, parameter in self._model.named_parameters())

    def _whole(self, sharded: Any) -> Tensor:
        return sharded.to(self._setup.device).full_tensor() if self._setup.ranks.count > 1 else sharded.to_local()

    def flush(self) -> None:
        """The update runs on the CPU, inside `step`."""

    def timeline(self) -> list[Span]:
        return self._phases.spans()

    def describe(self) -> dict[str, Any]:
        return {
            "micro_batch_size": self._rows,
            "sums_gradients_on_gpu": self._sums_on_gpu,
            "uncheckpointed_layers": self._uncheckpointed,
        }
