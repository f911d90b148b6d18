"""Reads the data that a run names, and counts its steps."""

from dataclasses import dataclass, replace
from pathlib import Path

from transformers import PreTrainedConfig

from megatrain.config.schema import Config
from megatrain.data.encoding import Encoder
from megatrain.data.parallel_encoding import Encoding
from megatrain.data.rows import Rows
from megatrain.data.sources import Epochs, RandomTokens, Source
from megatrain.data.splits import Splits, Tell
from megatrain.settings import ROW_ALIGNMENT, Settings
from megatrain.training.opening import own_limit, usual_length
from megatrain.training.schedules import share_of

CACHE = ".cache"  # the folder of encoded rows, under `results_dir`


@dataclass(frozen=True)
class Batches:
    """What a run steps through."""

    source: Source
    rows: Rows | None  # None for random tokens
    eval_rows: Rows | None
    steps: int
    longest: int  # tokens in the longest row, whether it is trained on or evaluated

    def fitted(self, settings: Settings) -> Settings:
        """Memory is planned for the rows that there are, and not for a limit that none of them reaches."""
        if self.rows is not None:
            batch_size = min(settings.batch_size, len(self.rows)) * self.rows.summary.sides
            seq_len = min(settings.seq_len, -(-self.longest // ROW_ALIGNMENT) * ROW_ALIGNMENT)
            settings = replace(settings, seq_len=seq_len, batch_size=batch_size)
        if self.source.is_uneven or settings.pack:
            settings = replace(settings, batch_tokens=self.source.most_tokens(self.steps))
        return settings


def read_batches(config: Config, model: PreTrainedConfig, encoder: Encoder, tell: Tell) -> Batches:
    data, train, splits = config.data, config.train, open_splits(config, model, encoder, tell)
    assert train.batch_size is not None
    # The evaluated rows are fewer, so reading them first shows their faults sooner.
    eval_rows = splits.evaluation() if data.eval_path or (data.holdout and data.path) else None
    rows = None if config.has_random_tokens else splits.training()
    source: Source
    if rows is None:
        vocabulary, longest = model.get_text_config().vocab_size, usual_length(config, model)
        source = RandomTokens(vocabulary, train.batch_size, longest, train.seed, data.lengths)
    else:
        source, longest = Epochs(rows, train.batch_size, data.shuffle, train.seed), rows.longest
    steps = train.steps or share_of(source.steps_per_epoch, train.epochs or 1)
    return Batches(source, rows, eval_rows, steps, max(longest, eval_rows.longest if eval_rows else 0))


def open_splits(config: Config, model: PreTrainedConfig, encoder: Encoder, tell: Tell) -> Splits:
    """Without `train.seq_len`, only the model's own limit cuts a row."""
    vocabulary = model.get_text_config().vocab_size
    encoding = Encoding(encoder, config.train.seq_len or own_limit(model), vocabulary, usual_length(config, model))
    return Splits(encoding, Path(config.results_dir).expanduser() / CACHE, tell)
