"""Plain PyTorch with everything on the device: fp32 weights, autocast, and fused AdamW."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from megatrain.baselines.phases import Phases
from megatrain.baselines.plain import PlainModel, Setup, set_learning_rate
from megatrain.baselines.sizing import size_baseline
from megatrain.baselines.tuning import tune
from megatrain.batch import Batch
from megatrain.config.schema import SystemConfig
from megatrain.hardware.timeline import Span
from megatrain.model.experts import autocast_experts
from megatrain.system import StepResult


class TorchOptimizer:
    """Clipping, and PyTorch's fused AdamW."""

    def __init__(self, model: PlainModel, setup: Setup) -> None:
        groups, options = model.adamw_arguments()
        self._parameters = list(model.module.parameters())
        self._adamw = torch.optim.AdamW(groups, **options, fused=True)
        self._model, self._clip, self._ranks = model, setup.settings.clip, setup.ranks

    def step(self, loss: Tensor, lr: float) -> StepResult:
        gradients = [_local(parameter.grad) for parameter in self._parameters if parameter.grad is not None]
        # On a CPU, clip_grad_norm_ sums a whole matrix in fp32 on one core, which is slow and comes out too low.
        rows = torch.cat([torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in gradients])
        norm = self._ranks.add_up(rows.double().square().sum()).sqrt().item()
        result = StepResult(self._model.whole_loss(loss), norm, skipped=not math.isfinite(norm))
        if not result.skipped:
            if 0 < self._clip < norm + 1e-6:
                torch._foreach_mul_(gradients, self._clip / (norm + 1e-6))
            set_learning_rate(self._adamw, lr)
            self._adamw.step()
        self._adamw.zero_grad()
        return result


def _local(gradient: Tensor) -> Tensor:
    return gradient.to_local() if isinstance(gradient, DTensor) else gradient


class Native:
    def __init__(self, setup: Setup, system: SystemConfig) -> None:
        self._setup = setup
        self._phases = Phases(setup.device)
        self._model = model = PlainModel(setup, torch.float32)
        if setup.dtype == torch.bfloat16:
            autocast_experts(model.module)
        tune(model, setup, system)
        sizing = size_baseline(setup, model.decoder, system)
        self._rows, self._uncheckpointed = sizing.rows, sizing.uncheckpointed_layers
        model.recompute_layers(self._uncheckpointed)
        for _ in model.load():
            pass
        self._optimizer = TorchOptimizer(model, setup)

    def step(self, batch: Batch, lr: float) -> StepResult:
        total = torch.zeros((), device=self._setup.device)
        with self._phases.step():
            for inputs, share, _ in self._model.micro_batches(batch, self._rows):
                with self._phases.passes():
                    loss = self._forward(**inputs).loss * share
                    loss.backward()
                total += loss.detach()
            with self._phases.update():
                return self._optimizer.step(total, lr)

    def evaluate(self, batch: Batch) -> float:
        return self._model.evaluate(self._forward, batch, self._rows)

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, parameter.detach()) for name, parameter in self._model.named_parameters())

    def flush(self) -> None:
        if self._setup.has_gpu:
            torch.cuda.synchronize()

    def timeline(self) -> list[Span]:
        return self._phases.spans()

    def describe(self) -> dict[str, Any]:
        recomputes = self._uncheckpointed < len(self._model.decoder.layers)
        return {"micro_batch_size": self._rows, "recomputes": recomputes, "uncheckpointed_layers": self._uncheckpointed}

    def _forward(self, **inputs: Any) -> Any:
        device, dtype = self._setup.device, self._setup.dtype
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            return self._model.module(**inputs)
