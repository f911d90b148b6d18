"""Reads the data that a run names, and counts its steps."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from transformers import PreTrainedConfig

from megatrain.batch import Batch
from megatrain.config.schema import Config
from megatrain.config.unread import unread_without_images
from megatrain.data.encoding import Encoder
from megatrain.data.mixing import Mixture
from megatrain.data.parallel_encoding import Encoding
from megatrain.data.prompts import NO_IMAGES, PromptEncoder, PromptEncoding
from megatrain.data.rows import Rows
from megatrain.data.sampled import LongestReplies
from megatrain.data.sources import Epochs, RandomTokens, Source
from megatrain.data.splits import Splits, Tell
from megatrain.errors import InputError
from megatrain.model import sharing
from megatrain.model.decoder import Decoder
from megatrain.programs.prefixes import Tree
from megatrain.saving.checkpoints import saved_data
from megatrain.settings import ROW_ALIGNMENT, Settings
from megatrain.training.opening import own_limit, usual_length
from megatrain.training.schedules import share_of

CACHE = ".cache"  # the folder of encoded rows, under `results_dir`
KEEPS_TOGETHER = "conversations stay together"  # in a manifest's `data`

_SAMPLED_TOKENS = 2**23


@dataclass(frozen=True)
class Batches:
    """What a run steps through."""

    source: Source
    rows: Rows | None  # None for random tokens
    eval_rows: Rows | None
    steps: int
    longest: int  # tokens in the longest row, whether it is trained on or evaluated
    replies: LongestReplies | None = None  # if the source's rows are prompts

    @property
    def planned(self) -> Source:
        """The rows that the engine is to expect."""
        return self.replies or self.source

    @property
    def has_images(self) -> bool:
        return any(rows and rows.has_images for rows in (self.rows, self.eval_rows))

    def fitted(self, settings: Settings) -> Settings:
        """Memory is planned for the rows that there are, and not for a limit that none of them reaches."""
        if self.rows is not None:
            batch_size = min(settings.batch_size, len(self.rows)) * self.rows.summary.sides
            seq_len = min(settings.seq_len, -(-self.longest // ROW_ALIGNMENT) * ROW_ALIGNMENT)
            settings = replace(settings, seq_len=seq_len, batch_size=batch_size)
        if self.replies:
            prompts, samples, reply_tokens = settings.batch_size, self.replies.samples, self.replies.reply_tokens
            cache_tokens = prompts * (self.longest + (samples - 1) * reply_tokens)
            settings = replace(settings, batch_size=prompts * samples, cache_tokens=cache_tokens)
        if self.planned.is_uneven or settings.pack:
            settings = replace(settings, batch_tokens=self.planned.most_tokens(self.steps))
        return replace(settings, image_share=self._image_share(settings)) if self.has_images else settings

    def _image_share(self, settings: Settings) -> float:
        """Of the steps' tokens. Where only the evaluated rows have images, it is that of a single token."""
        if not (self.rows and self.rows.has_images):
            return 1 / (settings.batch_size * settings.seq_len)
        if isinstance(self.source, Mixture):  # its steps are not like the data as a whole
            steps = self.sampled(settings)
            images = [image for batch in steps for row in batch.images or () for image in row]
            return max(1, sum(image.stop - image.start for image in images)) / sum(batch.tokens for batch in steps)
        return self.rows.summary.image_tokens / self.rows.summary.tokens

    def sampled(self, settings: Settings) -> list[Batch]:
        """Some steps, spread evenly over the run or its first epoch."""
        steps = min(self.steps, self.source.steps_per_epoch) if self.rows else self.steps
        count = min(steps, 1 + _SAMPLED_TOKENS // (settings.batch_tokens or settings.batch_size * settings.seq_len), 64)
        return [self.planned.batch(number * steps // count) for number in range(count)]

    def with_sharing(self, settings: Settings, decoder: Decoder, could_pack: bool) -> Settings:
        """Decides from some of the steps whether to share prefixes, and plans for the tokens that are then computed."""
        if settings.share_prefixes is False or settings.slice_tokens or sharing.obstacle(decoder, settings.dropout):
            return settings
        trees = [*map(Tree.of, self.sampled(settings))]
        computed = sum(tree.tokens for tree in trees) / sum(tree.row_tokens for tree in trees)
        if computed > 1 - sharing.least_saving(settings.pack, could_pack) and not settings.share_prefixes:
            # Replies that end early share more than the longest ones, so the engine then decides for each step.
            return settings if self.replies else replace(settings, share_prefixes=False)
        # A step that was not looked at may be larger, and is then divided by gradient accumulation.
        tokens = max(tree.tokens for tree in trees) * (1 if len(trees) == self.steps else 1.1)
        # A line ends where its rows share least, so the next repeats about that much.
        repeated = np.quantile([common for tree in trees for common in tree.shared[1:]] or [0], 0.25)
        return replace(settings, share_prefixes=True, batch_tokens=int(tokens), prefix_tokens=int(repeated))


def read_batches(config: Config, model: PreTrainedConfig, encoder: Encoder, tell: Tell) -> Batches:
    data, train, splits = config.data, config.train, open_splits(config, model, encoder, tell)
    batch_size = train.batch_size
    assert batch_size is not None
    rows, eval_rows = read_rows(config, splits, tell)
    source: Source
    steps = train.steps
    reply_tokens = config.generation.max_tokens if train.samples else 0
    if rows is None:
        vocabulary, longest = model.get_text_config().vocab_size, usual_length(config, model) - reply_tokens
        if longest < 1:
            raise InputError(f"generation.max_tokens={reply_tokens} leaves no room for a prompt in train.seq_len.")
        source = RandomTokens(vocabulary, batch_size, longest, train.seed, data.lengths)
    elif data.weights:
        source = Mixture(rows, data.weights, batch_size, data.shuffle, train.seed, train.steps, train.epochs or 1)
        _describe(source, data.paths, "pairs" if rows.summary.sides > 1 else "rows", tell)
        longest, steps = rows.longest, source.steps_per_epoch
    else:
        source = Epochs(rows, batch_size, data.shuffle, train.seed, keeps_together(config))
        longest = rows.longest
    steps = steps or share_of(source.steps_per_epoch, train.epochs or 1)
    longest, replies = max(longest, eval_rows.longest if eval_rows else 0) + reply_tokens, None
    if train.samples:
        prompts = min(batch_size, len(rows)) if rows else batch_size
        replies = LongestReplies(source, train.samples, reply_tokens, prompts, source.is_uneven or rows is not None)
    return Batches(source, rows, eval_rows, steps, longest, replies)


def read_rows(config: Config, splits: Splits, tell: Tell) -> tuple[Rows | None, Rows | None]:
    """The rows to train on, and those to evaluate."""
    data = config.data
    # The evaluated rows are fewer, so reading them first shows their faults sooner.
    eval_rows = splits.evaluation() if data.eval_path or (data.holdout and data.path) else None
    if eval_rows and (config.measure.exact_match or config.measure.replies):
        check_askable(config, eval_rows)
    rows = None if config.has_random_tokens else splits.training()
    if rows and eval_rows and rows.processor and not eval_rows.processor:  # its chat template now holds for all rows
        eval_rows = splits.evaluation()
    if not any(each and each.has_images for each in (rows, eval_rows)):
        for notice in unread_without_images(config):
            tell(warning=notice)
    return rows, eval_rows


def check_askable(config: Config, evaluated: Rows) -> None:
    if evaluated.has_images:
        asking = "Exact match" if config.scores_answers else "measure.replies"
        raise InputError(f"{asking} needs replies to the evaluation rows, which have images. {NO_IMAGES}")


def _describe(mixture: Mixture, names: list[str], noun: str, tell: Tell) -> None:
    drawn = mixture.drawn()
    all_rows, all_tokens = sum(each.rows for each in drawn), sum(each.tokens for each in drawn)
    for name, (rows, tokens, epochs) in zip(names, drawn, strict=True):
        tell(
            said=f"{name} gives {rows:,} {noun} ({rows / all_rows:.0%}) and {tokens:,} tokens "
            f"({tokens / all_tokens:.0%}), in {epochs:,.2f} epochs"
        )


def keeps_together(config: Config) -> bool:
    """A run that began by shuffling each row by itself goes on so, or its epoch would repeat some and miss others."""
    saved = saved_data(config.checkpoint.dir) if config.checkpoint.dir else {}
    return "rows" not in saved or saved.get(KEEPS_TOGETHER, False)


def open_splits(config: Config, model: PreTrainedConfig, encoder: Encoder, tell: Tell) -> Splits:
    """Without `train.seq_len`, only the model's own limit cuts a row."""
    if config.train.samples:
        return open_prompts(config, model, encoder, tell, config.generation.max_tokens)
    vocabulary = model.get_text_config().vocab_size
    encoding = Encoding(encoder, config.train.seq_len or own_limit(model), vocabulary, usual_length(config, model))
    return Splits(encoding, Path(config.results_dir).expanduser() / CACHE, tell)


def open_prompts(config: Config, model: PreTrainedConfig, encoder: Encoder, tell: Tell, reply_tokens: int) -> Splits:
    """Its rows are `PromptRows`. A prompt that leaves no room for `reply_tokens` is refused."""
    limit, vocabulary = config.train.seq_len or own_limit(model), model.get_text_config().vocab_size
    encoding = PromptEncoding(PromptEncoder.like(encoder), limit, vocabulary, reply_tokens=reply_tokens)
    return Splits(encoding, Path(config.results_dir).expanduser() / CACHE, tell)
