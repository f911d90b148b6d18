"""TRL's GRPOTrainer, which samples through transformers' `generate`. The harness feeds it prompts of random tokens."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from megatrain.baselines.native import TorchOptimizer
from megatrain.baselines.plain import PlainModel, Setup
from megatrain.batch import Batch
from megatrain.config.schema import GenerationConfig
from megatrain.errors import Unsupported
from megatrain.kernels.attention.backends import fastest_attention
from megatrain.model.attention import own_attention
from megatrain.system import StepResult

_MICRO_BATCH_ROWS = 16


class Trl:
    """Its weights and moments have the type of the arithmetic. In bf16 that is fastest, and is not exact."""

    def __init__(self, setup: Setup, samples: int, generation: GenerationConfig) -> None:
        try:
            import trl
        except ImportError as error:
            raise Unsupported('TRL is not installed. Install the extra: pip install ".[trl]"') from error
        self._trl, self._samples, self._generation = trl, samples, generation
        self._setup = setup = replace(setup, settings=replace(setup.settings, pack=False))
        self._rows = setup.micro_batch_limit or setup.settings.micro_batch_size or _MICRO_BATCH_ROWS
        self._model = model = PlainModel(setup, setup.dtype)
        model.recompute_layers(0)
        for _ in model.load():
            pass
        model.module.generation_config.eos_token_id = None
        model.module.generate = partial(_with_growing_keys, model.module.generate, setup.device)
        self._optimizer = TorchOptimizer(model, setup)
        self._trainer_for = cache(self._make_trainer)
        self._reward: Callable[[list[list[int]]], list[float]]

    def step_on_prompts(
        self, prompts: list[list[int]], reward: Callable[[list[list[int]]], list[float]], lr: float
    ) -> StepResult:
        rows = [{"prompt": " ".join(map(_word, prompt))} for prompt in prompts for _ in range(self._samples)]
        trainer, module, self._reward = self._trainer_for(len(rows)), self._model.module, reward
        with own_attention(module):  # the trainer's first micro-batch samples for all of them
            losses = [trainer.training_step(module, rows, None) for _ in range(trainer.args.steps_per_generation)]
        return self._optimizer.step(torch.stack(losses).sum(), lr)

    def step(self, batch: Batch, lr: float) -> StepResult:
        raise Unsupported("system=trl trains only on its own samples.")

    def evaluate(self, batch: Batch) -> float:
        raise Unsupported("system=trl is not evaluated.")

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, parameter.detach().float()) for name, parameter in self._model.named_parameters())

    def flush(self) -> None:
        if self._setup.has_gpu:
            torch.cuda.synchronize()

    def describe(self) -> dict[str, Any]:
        return {"micro_batch_size": self._rows, "uncheckpointed_layers": 0}

    def _make_trainer(self, rows: int) -> Any:
        """A trainer serves one size of batch. A shortened warm-up has another."""

        def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
            return self._reward(completion_ids)

        setup, generation = self._setup, self._generation
        at_once = max(math.gcd(rows, count) for count in range(1, self._rows + 1))
        arguments = self._trl.GRPOConfig(
            output_dir=str(setup.scratch),
            per_device_train_batch_size=at_once,
            gradient_accumulation_steps=rows // at_once,
            num_generations=self._samples,
            max_completion_length=generation.max_tokens,
            temperature=generation.sampling_temperature,
            top_p=generation.top_p,
            disable_dropout=True,
            seed=setup.settings.seed % 2**32,
            use_cpu=not setup.has_gpu,
            bf16=False,  # the weights have that type already
            report_to=[],
        )
        tokenizer, unread = _spelling(self._model.decoder.vocabulary), Dataset.from_list([{"prompt": ""}])
        trainer = self._trl.GRPOTrainer(self._model.module, reward, arguments, unread, processing_class=tokenizer)
        trainer.current_gradient_accumulation_steps = rows // at_once  # as its own loop would set it
        return trainer


def _with_growing_keys(generate: Callable[..., Any], device: torch.device, *args: Any, **kwargs: Any) -> Any:
    """On Hopper, PyTorch would choose cuDNN's attention, and build a kernel for every token."""
    with fastest_attention(device, fixed_shape=False):
        return generate(*args, **kwargs)


def _word(token: int) -> str:
    return f"<{token}>"


def _spelling(vocabulary: int) -> PreTrainedTokenizerFast:
    """A word for each token. The end token lies beyond the model's, so no reply ends early."""
    tokenizer = Tokenizer(models.WordLevel({_word(token): token for token in range(vocabulary + 1)}, _word(0)))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=_word(0), eos_token=_word(vocabulary))
