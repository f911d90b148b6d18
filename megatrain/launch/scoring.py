"""Generates answers to the evaluation rows in plain transformers, whichever system trained the model."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from megatrain.baselines.plain import PlainModel, Setup
from megatrain.config.schema import Config
from megatrain.data.splits import Tell
from megatrain.hardware.devices import DTYPES, choose_device
from megatrain.model.hybrid import suitable_kernels
from megatrain.model.skeleton import learned_positions
from megatrain.model.vocabulary import forget_new_tokens
from megatrain.planning.workload import compute_dtype
from megatrain.settings import MOST_ROW_TOKENS
from megatrain.training.answers import check_scoring, same_answer, split_question
from megatrain.training.batches import open_splits
from megatrain.training.opening import open_model, pinned, usual_length

_ROWS_AT_ONCE = 32


class Scorer:
    """Scores the weights in `tuned`, or else the model as the configuration names it."""

    def __init__(self, config: Config, scratch: Path, tuned: Path | None, tell: Tell) -> None:
        config = pinned(config)
        model, self._encoder = open_model(config)
        if tuned:
            forget_new_tokens(model)
        if getattr(model.get_text_config(), "output_router_logits", False):
            model.get_text_config().output_router_logits = False  # transformers cannot generate with it
        self._device = device = choose_device()
        dtype = compute_dtype(config.train.dtype, device.type == "cuda")
        tell = (lambda **_: None) if tuned else tell  # training has already shown these lines
        splits = open_splits(config, model, self._encoder, tell)
        config = replace(config, train=replace(config.train, dtype=dtype, seq_len=usual_length(config, model)))
        weights = str(tuned) if tuned else config.model.source
        setup = Setup(model, weights, config.settings(), device, DTYPES[dtype], scratch, None)
        self._model = PlainModel(setup, setup.dtype, generates=True)
        decoder = self._model.decoder
        self.config = replace(config, model=replace(config.model, layers=len(decoder.layers)))
        self.parameters = decoder.parameters
        # Rows are not cut to train.seq_len, which would take their answers off.
        self._longest = learned_positions(decoder.model) or MOST_ROW_TOKENS
        self._rows = splits.evaluation(self._longest)
        self.questions = len(self._rows)
        check_scoring(self._rows, decoder, device)

    def progress(self) -> Iterator[tuple[int, int]]:
        """After each batch, how many rows have been answered, and how many correctly."""
        for _ in self._model.load():
            pass
        self._model.module.eval()
        correct = 0
        for first in range(0, self.questions, _ROWS_AT_ONCE):
            end = min(first + _ROWS_AT_ONCE, self.questions)
            correct += sum(same_answer(*pair) for pair in self._replies(range(first, end)))
            yield end, correct

    def _replies(self, indices: range) -> Iterator[tuple[str, str]]:
        """Each row's greedy reply, and its reference."""
        tokenizer, batch = self._encoder.tokenizer, self._rows.take(indices)
        questions, references = zip(*map(split_question, batch.input_ids, batch.labels), strict=True)
        padded = pad_sequence([torch.tensor(row) for row in questions], True, -1, "left").to(self._device)
        last_tokens = {int(reference[-1]) for reference in references}
        ends = sorted({tokenizer.eos_token_id, *last_tokens.intersection(tokenizer.added_tokens_decoder)} - {None})
        greedy = GenerationConfig(
            do_sample=False,
            use_cache=True,
            max_new_tokens=min(self.config.measure.answer_tokens, self._longest - padded.shape[1]),
            eos_token_id=ends or None,
            pad_token_id=next(iter(ends), 0),
        )
        with suitable_kernels(self._device, self._model.decoder.dtype):
            generated = self._model.module.generate(
                input_ids=padded.clamp(min=0), attention_mask=(padded >= 0).long(), generation_config=greedy
            )
        for reply, reference in zip(generated[:, padded.shape[1] :].tolist(), references, strict=True):
            yield (
                tokenizer.decode([token for token in reply if token < len(tokenizer)], skip_special_tokens=True),
                tokenizer.decode(reference.tolist(), skip_special_tokens=True),
            )
