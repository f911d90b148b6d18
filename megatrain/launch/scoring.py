"""`task=score`: exact match for a model as it is saved, whichever system trained it."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from megatrain.config.schema import Config, with_values
from megatrain.model.vocabulary import forget_new_tokens
from megatrain.programs.generating.request import generating_words
from megatrain.programs.generating.untrained import rows_in_a_call
from megatrain.training.batches import open_splits
from megatrain.training.opening import open_model, open_untrained, pinned
from megatrain.training.replies import Questions, longest_row


def score(config: Config, tuned: Path | None, report: Callable[..., None], watch: Callable[[str], None]) -> None:
    """Scores the weights in `tuned`, or else the model as the configuration names it."""
    config = pinned(config)
    model, encoder = open_model(config)
    weights = config.model.source
    if tuned and not config.export_adapter:
        forget_new_tokens(model)
        weights = str(tuned)
    if tuned:  # it holds any adapters, merged or by themselves
        config = with_values(config, {"model.adapter": str(tuned) if config.export_adapter else None})
    splits = open_splits(config, model, encoder, (lambda **_: None) if tuned else report)  # training has said all that
    untrained, filled_in = open_untrained(config, model)
    with closing(untrained):
        questions = Questions(config, encoder, splits.evaluation(longest_row(untrained.decoder)), untrained.decoder)
        if tuned is None:
            report(config=asdict(filled_in), parameters=untrained.decoder.parameters)
        untrained.load(weights)
        for tally in questions.answer(
            untrained.generate, rows_in_a_call(untrained.device), lambda *counts: watch(generating_words(*counts))
        ):
            report(said=f"Answered {tally.rows:,} of {questions.count:,} rows, {tally.correct:,} correctly")
    for lines in tally.shown:
        report(said=lines)
    report(exact_match={"correct": tally.correct, "rows": tally.rows})
