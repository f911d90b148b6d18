"""Rows that ask for a reply."""

import pytest

from megatrain import InputError
from megatrain.data.prompts import PromptEncoder, PromptEncoding
from megatrain.data.splits import Splits
from tests.command import write_rows
from tests.data.loading import encoder_for

TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"  # noqa: E501
USER, REPLY = {"role": "user", "content": "2+2"}, {"role": "assistant", "content": "4"}
ASKED = "<|user|>2+2</s><|assistant|>"


@pytest.fixture
def splits(tmp_path):
    def opened(rows, **data):
        encoder = PromptEncoder.like(encoder_for(TEMPLATE, path=write_rows(tmp_path / "rows.jsonl", rows), **data))
        opened.decode = encoder.tokenizer.decode
        return Splits(PromptEncoding(encoder, 100, 1000, reply_tokens=20), tmp_path / "cache", lambda **_: None)

    return opened


@pytest.mark.parametrize(
    ("row", "data", "text", "given", "reference"),
    [
        ({"prompt": "2+2"}, {}, ASKED, "2+2", None),
        ({"question": "2+2", "Answer": 4}, {}, ASKED, "2+2", "4"),
        ({"prompt": [USER], "completion": [REPLY]}, {}, ASKED, [USER], "4"),
        ({"messages": [USER]}, {}, ASKED, [USER], None),
        ({"messages": [USER, REPLY, USER, REPLY]}, {}, f"{ASKED}4</s>{ASKED}", [USER, REPLY, USER], "4"),
        ({"prompt": "2+2", "system": "Add"}, {}, f"<|system|>Add</s>{ASKED}", "2+2", None),
        ({"prompt": "2+2 "}, {"chat_template": False}, "2+2 ", "2+2 ", None),
        ({"q": "2+2", "a": "4", "answer": "5"}, {"prompt_column": "q", "response_column": "a"}, ASKED, "2+2", "4"),
        ({"input_ids": [97, 98, 99]}, {}, "abc", None, None),
        ({"input_ids": [97, 98, 99], "labels": [-100, -100, 99]}, {}, "ab", None, None),
    ],
)
def test_layouts(splits, row, data, text, given, reference):
    [prompt] = splits([row | {"level": [1, {"a": 2}]}], **data).training()
    assert (splits.decode(prompt.tokens), prompt.given, prompt.reference) == (text, given, reference)
    assert prompt.columns["level"] == [1, {"a": 2}]


def test_a_holdout_keeps_each_prompt_with_its_columns_and_on_one_side(splits):
    both = splits([{"prompt": "x" * (1 + n % 6), "id": n} for n in range(12)], holdout=0.34)
    evaluated, trained = both.evaluation(), both.training()
    assert [[each.columns["id"] for each in rows] for rows in (evaluated, trained)] == [
        [2, 5, 8, 11],
        [0, 1, 3, 4, 6, 7, 9, 10],
    ]
    batch = evaluated.take(range(4))
    assert evaluated.lengths().tolist() == batch.lengths and evaluated.longest == trained.longest + 1
    assert not batch.targets and trained.summary.findings.stop_tokens


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "x" * 90}, "line 1: a prompt of .* leaves no room"),
        ({"text": "a"}, "a row needs input_ids or prompt"),
        ({"prompt": ""}, "is empty"),
        ({"prompt": [USER, REPLY]}, "nothing to reply to"),
        ({"question": "a", "context": "b"}, "may depend on the column context"),
    ],
)
def test_refusals(splits, row, words):
    with pytest.raises(InputError, match=words):
        splits([row]).training()
