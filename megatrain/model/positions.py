"""How long a row a model has positions for."""

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

# A row's first position is the one after the padding token's id.
_AFTER_PADDING = {
    "camembert",
    "data2vec-text",
    "roberta",
    "roberta-prelayernorm",
    "xlm-roberta",
    "xlm-roberta-xl",
    "xmod",
}
# Their tables of sines or biases are not learned, but end all the same.
_COMPUTED_TABLES = {"codegen", "ctrl", "gptj", "mpt"}


def configured_positions(config: PreTrainedConfig) -> int | None:
    """The longest row that the model is set up for. One without a table of positions still runs on longer rows."""
    text = config.get_text_config()
    count: int | None = getattr(text, "max_seq_len" if text.model_type == "mpt" else "max_position_embeddings", None)
    return count - text.pad_token_id - 1 if text.model_type in _AFTER_PADDING else count


def tabled_positions(model: PreTrainedModel) -> int | None:
    """The longest row that can run at all, if the model looks its positions up in a table."""
    limit = configured_positions(model.config)
    if model.config.model_type in _AFTER_PADDING | _COMPUTED_TABLES:
        return limit
    tables = {module for module in model.modules() if isinstance(module, nn.Embedding)} - {model.get_input_embeddings()}
    # Some start at an offset of two. Other tables are looked up by token.
    has_one = limit and any(table.weight is not None and 0 <= table.num_embeddings - limit <= 2 for table in tables)
    return limit if has_one else None
