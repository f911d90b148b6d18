"""Layouts, and the targets of a conversation."""

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from megatrain import InputError
from megatrain.config import DataConfig
from megatrain.data.encoding import Encoder, load_tokenizer

WORDS = ["<eos>", "<end>", "<think>", "system", "user", "assistant", *"abcdefgh"]
TURNS = "{% for m in messages %}{{ m.role }} {{ m.content | trim }} <end> {% endfor %}"
TEMPLATES = {
    "stock": TURNS + "{% if add_generation_prompt %}assistant {% endif %}",
    "opens the reply": TURNS + "{% if add_generation_prompt %}assistant <think> {% endif %}",
    "moves the system prompt": (
        "{% for m in messages %}{{ m.role }} "
        "{% if m.role == 'user' and loop.revindex <= 2 %}system {% endif %}{{ m.content }} <end> {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    ),
}
CONVERSATION = [("user", "a"), ("assistant", "b c"), ("user", "d"), ("assistant", "e f g")]


def encoder(template=TEMPLATES["stock"], **data):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<eos>", "pad_token": "<eos>", "extra_special_tokens": ["<end>"]}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template, **special)
    return Encoder(DataConfig(**data), lambda: tokenizer)


def marked(encoder, row):
    """The row's words, with the targets in upper case."""
    pairs = zip(*encoder.encode(row, 100), strict=True)
    return " ".join(WORDS[token] if label == -100 else WORDS[label].upper() for token, label in pairs)


def messages(turns):
    return [{"role": role, "content": content} for role, content in turns]


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_targets_are_every_reply_and_the_token_that_ends_it(template):
    text = marked(encoder(TEMPLATES[template]), {"messages": messages(CONVERSATION)})
    assert text.replace("system ", "") == "user a <end> assistant B C <END> user d <end> assistant E F G <END>"


def test_a_template_without_an_end_token_gets_one_at_the_end():
    template = TEMPLATES["stock"].replace("<end> ", "")
    assert (
        marked(encoder(template), {"messages": messages(CONVERSATION)})
        == "user a assistant B C user d assistant E F G <EOS>"
    )


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"messages": messages([("user", "a b"), ("assistant", "c")])}, {}),
        ({"messages": '[{"role": "User", "content": "a b"}, {"role": "assistant", "content": [{"text": "c"}]}]'}, {}),
        ({"conversations": [{"from": "human", "value": "a b"}, {"from": "gpt", "value": "c"}]}, {}),
        ({"prompt": "a b", "completion": "c"}, {}),
        ({"prompt": messages([("user", "a b")]), "completion": messages([("assistant", "c")])}, {}),
        ({"instruction": "a", "input": "b", "output": "c", "text": "h"}, {}),
        ({"instruction": "a b", "input": "", "output": "c"}, {}),
        ({"question": "a b", "answer": "c"}, {}),
        ({"query": "a b", "response": "c"}, {}),
        ({"frage": "a b", "antwort": "c", "text": "h"}, {"prompt_column": "Frage", "response_column": "Antwort"}),
        ({"chat": messages([("user", "a b"), ("assistant", "c")])}, {"messages_column": "chat"}),
    ],
)
def test_every_layout_of_one_exchange_gives_the_same_row(row, columns):
    assert marked(encoder(**columns), row) == "user a b <end> assistant C <END>"


def test_without_a_template_the_end_token_is_a_target_although_it_pads():
    assert marked(encoder(chat_template=False), {"prompt": "a b ", "completion": "c"}) == "a b C <EOS>"


def test_a_template_that_refuses_a_row_is_quoted():
    with pytest.raises(InputError, match="refuses this conversation: Roles must alternate"):
        marked(encoder("{{ raise_exception('Roles must alternate') }}"), {"messages": messages(CONVERSATION)})


@pytest.mark.hub
def test_a_real_template_is_used_as_at_inference():
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    real = Encoder(DataConfig(), lambda: tokenizer)
    turns = messages(
        [("user", "Hi"), ("assistant", "Hello there"), ("user", "Again"), ("assistant", "Hello there again")]
    )
    input_ids, labels = real.encode({"messages": turns}, 100)
    assert input_ids == tokenizer.apply_chat_template(turns)["input_ids"]
    assert sum(label != -100 for label in labels) == 7
    assert real.show(input_ids, labels).endswith(r"assistant\n[[Hello there again<|im_end|>]]\n")
