"""The shapes of row that people bring from other tools."""

import json

import numpy as np
import pytest

from megatrain import InputError
from megatrain.data.findings import Findings
from tests.command import write_rows
from tests.data.loading import contents, encoder_for, load, shown, tokenizer_for
from tests.data.test_chat import CALLING, LOOKUP, PLAIN, TWO_ROUNDS, reply, user

EXCHANGE = [user("a\n\nb"), reply("c")]
TOOL = {"name": "fare", "parameters": {}}
THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
LISTING = "{% for tool in tools %}{{ tool.function.name }}; {% endfor %}" + CALLING


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"messages": EXCHANGE}, {}),
        ({"messages": json.dumps([{"Role": "User", "content": "a\n\nb"}, reply([{"text": "c"}])])}, {}),
        ({"conversations": sharegpt(("human", "a\n\nb"), ("gpt", "c"))}, {}),
        ({"prompt": "a\n\nb", "completion": "c"}, {}),
        ({"prompt": "a\n\nb", "response": "c"}, {}),
        ({"prompt": EXCHANGE[:1], "completion": EXCHANGE[1:]}, {}),
        ({"prompt": EXCHANGE[:1], "completion": "c", "label": True}, {}),
        ({"instruction": "a", "input": "b", "output": "c", "text": "h"}, {}),
        ({"instruction": "a", "context": "b", "response": "c"}, {}),
        ({"instruction": "a\n\nb", "input": "", "output": "c", "history": [], "images": []}, {}),
        ({"question": "a\n\nb", "answer": "c"}, {}),
        ({"query": "a\n\nb", "response": "c"}, {}),
        ({"frage": "a\n\nb", "antwort": "c", "image": "x"}, {"prompt_column": "Frage", "response_column": "Antwort"}),
        ({"chat": EXCHANGE}, {"messages_column": "chat"}),
    ],
)
def test_every_layout_of_one_exchange_gives_the_same_row(row, columns):
    assert shown(encoder_for(PLAIN, **columns), row) == ["user a\n\nb<|end|>assistant [[c<|end|>]]"]


@pytest.mark.parametrize(
    "row",
    [
        {
            "conversations": sharegpt(
                ("human", "Fare?"),
                ("function_call", '{"name": "fare", "arguments": {"to": "Ayr"}}'),
                ("observation", "4"),
                ("gpt", "Four."),
            ),
            "tools": json.dumps([TOOL]),
        },
        {
            "messages": [
                user("Fare?"),
                {"role": "assistant", "function_call": {"name": "fare", "arguments": '{"to": "Ayr"}'}},
                {"role": "function", "name": "fare", "content": 4},
                reply("Four."),
            ],
            "functions": [TOOL],
        },
        {"messages": list(LOOKUP), "tools": [{"type": "function", "function": TOOL}]},
    ],
)
def test_every_layout_of_a_tool_call_gives_the_same_row(row):
    assert shown(encoder_for(LISTING), row) == [
        'fare; user Fare?<|end|>assistant [[fare{"to": "Ayr"}<|end|>]]tool 4<|end|>assistant [[Four.<|end|>]]'
    ]


def test_a_history_is_trained_and_the_replies_within_a_prompt_are_not():
    encoder = encoder_for(PLAIN)
    alpaca = {"system": "Hi", "history": [["Bus?", "Nine."]], "instruction": "Train?", "output": "Ten."}
    assert shown(encoder, alpaca) == shown(encoder, {"messages": [{"role": "system", "content": "Hi"}, *TWO_ROUNDS]})
    assert shown(encoder, {"prompt": list(TWO_ROUNDS[:3]), "completion": list(TWO_ROUNDS[3:])}) == [
        "user Bus?<|end|>assistant Nine.<|end|>user Train?<|end|>assistant [[Ten.<|end|>]]"
    ]


def test_segments_are_trained_as_they_are_labelled():
    segments = [{"label": False, "text": "Bus? "}, {"label": True, "text": "Nine.</s>"}, {"label": False, "text": "."}]
    assert shown(encoder_for(PLAIN), {"segments": segments}) == ["Bus? [[Nine.</s>]]."]


def test_without_a_template_the_end_token_is_a_target():
    assert shown(encoder_for(PLAIN, chat_template=False), {"prompt": "a b ", "completion": "c"}) == ["a b [[c</s>]]"]


@pytest.mark.parametrize(
    ("masks", "input_ids", "labels"),
    [
        ({"attention_mask": [1, 1, 1, 0]}, [5, 6, 7], [5, 6, 7]),
        ({"attention_mask": [0, 1, 1, 1], "labels": [5, -100, 7, 8]}, [6, 7, 8], [-100, 7, 8]),
        ({"completion_mask": [0, 0, 1, 1], "position_ids": [0, 1, 2, 3]}, [5, 6, 7, 8], [-100, -100, 7, 8]),
        ({"assistant_masks": "[0, 1, 0, 1]", "loss_mask": [True] * 3 + [False]}, [5, 6, 7, 8], [-100, 6, -100, -100]),
    ],
)
def test_masks_take_off_padding_and_prompts(masks, input_ids, labels):
    (row,) = encoder_for(PLAIN).encode({"input_ids": [5, 6, 7, 8], **masks}, 100, Findings())
    assert (row.input_ids.tolist(), row.labels.tolist()) == (input_ids, labels)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [user("a"), reply("b", weight=0.5)]}, "weight must be 0 or 1"),
        ({"messages": [user("a", train=True), reply("b")]}, "train on a user turn"),
        ({"messages": [user("a"), reply("b", train_detail=[{"begin_offset": 0}])]}, "as segments"),
        ({"messages": [user([{"type": "input_audio"}]), reply("b")]}, "'input_audio', and only text"),
        ({"messages": [user("a"), reply(None, tool_calls=[{"name": "f", "arguments": "{"}])]}, "a JSON object"),
        ({"messages": [user("a"), reply("b", thinking="c", reasoning="d")]}, "thinking and reasoning, which differ"),
        ({"messages": [{"role": "system", "content": "a"}, *EXCHANGE], "system": "b"}, "different system prompts"),
        ({"messages": EXCHANGE, "videos": ["cat.mp4"]}, "videos holds media"),
        ({"messages": EXCHANGE, "images": ["cat.png"]}, "Images need a processor"),
        ({"prompt": "a", "completion": "b", "label": False}, "label is False"),
        ({"question": "a", "answer": "b", "context": "c"}, "may depend on the column context"),
        ({"text": "a", "weight": 0}, "weight is 0"),
        ({"text": "a", "completion_mask": [1]}, "needs input_ids"),
        ({"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}, "in the middle"),
        ({"input_ids": [1, 2, 3], "attention_mask": [1, 1, 2]}, "data.pack"),
        ({"input_ids": [1, 2, 3], "seq_lengths": [2, 1]}, "data.pack"),
        ({"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}, "data.pack"),
        ({"input_ids": [1, 2, 3], "completion_mask": [1]}, "3 input_ids but 1 completion_mask"),
    ],
)
def test_what_would_change_the_lesson_if_ignored_is_refused(row, cause):
    with pytest.raises(InputError, match=cause):
        shown(encoder_for(CALLING), row)


@pytest.mark.parametrize(
    "write", [json.dumps, repr, lambda turns: str(np.array(turns, dtype=object)).replace("} {", "}\n {")]
)
@pytest.mark.parametrize("columns", [("prompt", "completion"), ("question", "answer"), ("messages",)])
def test_turns_that_were_saved_as_text_are_turns(write, columns):
    cells = [list(TWO_ROUNDS)] if len(columns) == 1 else [list(TWO_ROUNDS[:3]), list(TWO_ROUNDS[3:])]
    saved, given = (dict(zip(columns, values, strict=True)) for values in (map(write, cells), cells))
    assert shown(encoder_for(PLAIN), saved) == shown(encoder_for(PLAIN), given)


@pytest.mark.parametrize(
    "mark", [{"loss_weight": 0.0}, {"masked": True}, {"Trainable": "false"}, {"step-loss-mask": 0}, {"skip": 1}]
)
def test_a_reply_that_is_masked_is_only_context_however_the_mark_is_spelled(mark):
    turns = [user("Bus?"), reply("Nine.", **mark), user("Train?"), reply("Ten.")]
    assert shown(encoder_for(PLAIN), {"messages": turns}) == [
        "user Bus?<|end|>assistant Nine.<|end|>user Train?<|end|>assistant [[Ten.<|end|>]]"
    ]


@pytest.mark.parametrize("field", [{"mask": True}, {"is_target": 0}, {"gold": True}])
def test_an_unknown_field_that_may_be_a_mask_is_refused(field):
    with pytest.raises(InputError, match="may say what to train on"):
        shown(encoder_for(PLAIN), {"messages": [user("a"), reply("b", **field), user("c"), reply("d")]})


@pytest.mark.parametrize(
    "mark", [{"label": 0}, {"label": "Bad"}, {"kto_tag": "0.0"}, {"is_correct": "no"}, {"rejected": True}, {"train": 0}]
)
def test_a_row_that_is_marked_as_bad_is_refused(mark):
    with pytest.raises(InputError, match="Filter the rows"):
        shown(encoder_for(PLAIN), {"prompt": "a", "completion": "b", **mark})
    assert shown(encoder_for(PLAIN), {"text": "a", "label": 0}) == ["[[a</s>]]"]


@pytest.mark.parametrize(
    "thought",
    [
        {"type": "reasoning", "value": "Hm."},
        {"type": "reasoning_text", "text": "Hm."},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
    ],
)
def test_reasoning_and_calls_may_be_parts_of_a_turn(thought):
    encoder = encoder_for(CALLING.replace("{{ m.content", THOUGHT + "{{ m.content"))
    parts = reply([thought, {"type": "tool_use", "name": "fare", "input": {"to": "Ayr"}}])
    fields = reply("", reasoning="Hm.", tool_calls=[{"name": "fare", "arguments": {"to": "Ayr"}}])
    (row,) = shown(encoder, {"messages": [user("a"), parts]})
    assert "Hm." in row
    assert [row] == shown(encoder, {"messages": [user("a"), fields]})


@pytest.mark.parametrize(
    ("bare", "own", "template"),
    [
        ({"text": "ab"}, {"text": "<s>ab</s>\n"}, False),
        ({"prompt": "a", "completion": "b"}, {"prompt": "<s>a", "completion": "b</s>"}, False),
        ({"prompt": "a", "completion": "b"}, {"prompt": "<s>a", "completion": "b</s>"}, True),
        ({"messages": [user("a"), reply("b")]}, {"messages": [user("a"), reply("b<|end|>")]}, True),
    ],
)
def test_a_start_or_an_end_token_of_the_rows_own_does_not_stand_twice(bare, own, template):
    encoder = encoder_for("{{ bos_token }}" + PLAIN, chat_template=template)
    encoder.tokenizer.add_bos_token = True
    (row,) = shown(encoder, own)
    assert row.count("<s>") == 1
    assert [row] == shown(encoder, bare)


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt }}{# <|user|> #}",
        "{% for m in messages %}{{ 'Q: ' ~ m.content ~ ' A:' if m.role == 'user' else m.content ~ '</s>' }}"
        "{% endfor %}",
    ],
)
def test_a_formatted_prompt_is_not_wrapped_again(template):
    encoder = encoder_for(template)
    prompt = encoder.tokenizer.apply_chat_template([user("Bus?")], tokenize=False, add_generation_prompt=True)
    with pytest.raises(InputError, match=r"data\.chat_template=false"):
        shown(encoder, {"prompt": prompt, "completion": "Nine."})
    end = "<|end|>" if "<|end|>" in template else "</s>"
    row = {"prompt": prompt, "completion": f"Nine.{end}"}
    assert shown(encoder_for(template, chat_template=False), row) == [f"{prompt}[[Nine.{end}]]"]


def test_the_sides_of_a_pair_follow_one_prompt(tmp_path):
    template = "{{ 'slow' if enable_thinking else 'fast' }}" + PLAIN.replace("{{ m.content", THOUGHT + "{{ m.content")
    for sides in (("chosen", "rejected"), ("rejected", "chosen")):
        pair = dict(zip(sides, ([reply("b", reasoning="Hm.")], [reply("c")]), strict=True))
        path = write_rows(tmp_path / "pairs.jsonl", [{"prompt": [user("a")], **pair}])
        rows = contents(load(path, tokenizer=tokenizer_for(template), pairs=True))
        chosen, rejected = (tokens[: labels.count(-100)] for tokens, labels in rows)
        assert chosen == rejected
        assert bytes(chosen[:4]) == b"slow"


def test_a_pair_whose_sides_are_equal_within_the_limit_is_dropped_and_counted(tmp_path):
    sides = [("a" * 30 + "b", "a" * 30 + "c"), ("d", "d"), ("e", "f")]
    path = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "?", "chosen": a, "rejected": b} for a, b in sides])
    load(path, seq_len=20, pairs=True, lines=(lines := []))
    assert lines[1].startswith("Pairs: 1 kept (0 of them cut), 2 dropped. 2 of those have two equal sides")


@pytest.mark.parametrize("row", [{"the vault code": "4471"}, {"messages": [{"role": "vault", "content": "a"}]}])
def test_a_refusal_can_be_shared_without_the_users_text(tmp_path, row):
    with pytest.raises(InputError, match="vault") as refusal:
        load(write_rows(tmp_path / "rows.jsonl", [row]))
    assert "line 1" in refusal.value.shareable
    assert "vault" not in refusal.value.shareable
