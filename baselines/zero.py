"""DeepSpeed ZeRO-3: offloaded to the CPU, tuned with Liger, with Reflow's overlapped optimizer, or on disk."""

import logging
import math
import os
import shutil
from collections.abc import Iterator
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

from megatrain.baselines.locked_memory import allow_locking
from megatrain.baselines.phases import Phases
from megatrain.baselines.plain import PlainModel, Setup, set_learning_rate
from megatrain.baselines.process_group import join_alone
from megatrain.baselines.sizing import INFINITY_DISK_BYTES, size_baseline
from megatrain.baselines.tuning import tune
from megatrain.baselines.zero_config import zero_config
from megatrain.baselines.zero_long_rows import offloading_inputs, tile_mlps
from megatrain.baselines.zero_operators import build_operators
from megatrain.batch import Batch
from megatrain.config.schema import SystemConfig
from megatrain.errors import Unsupported
from megatrain.hardware.timeline import Span
from megatrain.system import StepResult

_LOCKED_BYTES = 2  # the least for each parameter, since every ZeRO baseline pins its weights or its gradients


class Zero:
    def __init__(self, setup: Setup, system: SystemConfig) -> None:
        self._setup = setup
        self._phases = Phases(setup.device)
        self._system = system
        self._model = model = PlainModel(setup, setup.dtype)
        decoder = model.decoder
        self._check(decoder.parameters)
        tune(model, setup, system)
        self._sizing = sizing = size_baseline(setup, decoder, system)
        model.recompute_layers(sizing.uncheckpointed_layers)
        if sizing.tile_tokens:
            tile_mlps(decoder.templates, sizing.tile_tokens)
        self._offloading = offloading_inputs(sizing.offloads_inputs)
        deepspeed.utils.logger.setLevel(logging.ERROR)
        if setup.has_gpu:
            # PyTorch's pinned allocator rounds up to a power of two, which would nearly double the host memory.
            os.environ["DS_PIN_MEMORY_BACKEND"] = "native"
            allow_locking(int(_LOCKED_BYTES * system.offload_ratio * decoder.parameters / setup.ranks.count))
        build_operators(system.name, setup.has_gpu)

        self._rows = sizing.rows
        self._config = zero_config(system, setup, sizing.rows, decoder.parameters, sizing.weights_on_gpu)
        backend = "nccl" if setup.has_gpu else "gloo"
        join_alone(backend)
        deepspeed.init_distributed(backend, verbose=False)
        partitioned: Any = None
        for _, parameters in model.load():  # partitioned as they come, so the model never has to fit the GPU
            setup.ranks.wait_for_all()  # one of them may still be downloading
            if partitioned is None:
                deepspeed.zero.Init(module=nn.ParameterList(parameters), config_dict_or_path=self._config)
                partitioned = parameters[0]
            else:
                partitioned.convert_to_zero_parameters(param_list=parameters)
        groups, options = model.adamw_arguments()
        self._config["optimizer"] = {"type": "AdamW", "params": options}
        self._engine, *_ = deepspeed.initialize(model=model.module, model_parameters=groups, config=self._config)

    def step(self, batch: Batch, lr: float) -> StepResult:
        engine = self._engine
        set_learning_rate(engine.optimizer, lr)  # now, because Reflow starts to update during backward
        total = torch.zeros((), device=self._setup.device)
        with self._phases.step():
            for inputs, share, last in self._model.micro_batches(batch, self._rows):
                engine.set_gradient_accumulation_boundary(last)
                with self._phases.passes(), self._offloading:
                    loss = engine(**inputs).loss * share
                    engine.backward(loss, scale_wrt_gas=False)
                with self._phases.update():
                    engine.step()
                total += loss.detach()
        applied = engine.was_step_applied()
        norm = float(engine.get_global_grad_norm()) if applied else math.inf
        return StepResult(self._model.whole_loss(total), norm, not applied)

    def evaluate(self, batch: Batch) -> float:
        return self._model.evaluate(self._engine, batch, self._rows)

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        self.flush()
        for name, parameter in self._model.named_parameters():
            yield name, deepspeed.utils.safe_get_full_fp32_param(parameter).detach()

    def flush(self) -> None:
        with self._phases.flush():
            if self._system.name == "reflow":  # it commits its moments behind the next forward pass
                self._engine.optimizer._wait_for_pending_state_updates()
            if self._setup.has_gpu:
                torch.cuda.synchronize()

    def timeline(self) -> list[Span]:
        return self._phases.spans()

    def describe(self) -> dict[str, Any]:
        return {
            "micro_batch_size": self._rows,
            **{
                name: getattr(self._sizing, name)
                for name in ("uncheckpointed_layers", "offloads_inputs", "tile_tokens")
            },
            "liger": self._system.liger,
            "optimizer": type(self._engine.optimizer).__name__,
            "deepspeed": self._config,
        }

    def _check(self, parameters: int) -> None:
        setup, system = self._setup, self._system
        if system.name == "reflow" and not setup.has_gpu:
            raise Unsupported("Reflow needs a GPU.")
        if system.name == "reflow" and setup.dtype == torch.float32:
            raise Unsupported("Reflow does not train in fp32. Set train.dtype=bf16.")
        needed_bytes, free_bytes = INFINITY_DISK_BYTES * parameters, shutil.disk_usage(setup.scratch).free
        if setup.settings.disk_gb is not None:
            free_bytes = min(free_bytes, int(setup.settings.disk_gb * 1e9))
        if system.name == "infinity" and needed_bytes > free_bytes:
            raise Unsupported(
                f"ZeRO-Infinity needs {needed_bytes / 1e9:,.0f} GB of disk, and there is {free_bytes / 1e9:,.0f} GB. "
                "Point system.disk_dir at a larger one, or raise memory.disk_gb."
            )
