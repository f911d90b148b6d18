"""Adds `model.new_tokens` and the marks of our own chat template to a tokenizer."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from megatrain.errors import InputError, listed
from megatrain.model.vocabulary import NewToken

TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"


def extend(tokenizer: PreTrainedTokenizerBase, asked: Sequence[str], is_chatml: bool) -> list[NewToken]:
    """A token starts from the pieces that it was written in before."""
    known = tokenizer.get_vocab()
    for text in asked:
        if asked.count(text) > 1:
            raise InputError(f"model.new_tokens has {text!r} twice.")
    if existing := [f"{text!r} (id {known[text]})" for text in asked if text in known]:
        raise InputError(f"The tokenizer has {listed(existing)} already. Leave that out of model.new_tokens.")
    texts = list(dict.fromkeys([*((TURN_START, TURN_END) if is_chatml else ()), *asked]))
    # Without its last character, a mark that the tokenizer has already falls into pieces too.
    likes = {text: tokenizer.encode(text[:-1] if text in known else text, add_special_tokens=False) for text in texts}
    if TURN_END in likes and tokenizer.eos_token_id is not None:
        # Where a reply is over, a base model expects a new line or the end of the text.
        likes[TURN_END] = [tokenizer.eos_token_id, *tokenizer.encode("\n", add_special_tokens=False)[-1:]]
    tokenizer.add_tokens(texts, special_tokens=True)
    if is_chatml and tokenizer.bos_token not in (None, TURN_START) and opens_with_start_token(tokenizer):
        tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    return [NewToken(text, tokenizer.convert_tokens_to_ids(text), likes[text], text in known) for text in texts]


def opens_with_start_token(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether this tokenizer puts its start token before plain text."""
    return tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
