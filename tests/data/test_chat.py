"""The targets of a conversation, under small templates that each imitate one habit of real ones."""

from datetime import date

import pytest

from megatrain import InputError
from megatrain.config.schema import DataConfig
from megatrain.data.encoding import Encoder
from megatrain.data.findings import Findings
from megatrain.data.tokenizer import load_tokenizer, with_date
from tests.data.loading import encoder_for, real_templates, shown, tokenizer_for

ASK = "{% if add_generation_prompt %}assistant {% endif %}"
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"


def template(words="{{ m.content }}", end="<|end|>", ask=ASK):
    return "{% for m in messages %}{{ m.role }} " + words + end + "{% endfor %}" + ask


PLAIN = template()
CALLING = template("{{ m.content }}" + CALLS)
FORGETFUL = "{{ m.content.split('</think>')[-1] }}"


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def reply(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(arguments, name="fare"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def rows(source, *turns, eos="</s>", findings=None, **columns):
    return shown(encoder_for(source, eos), {"messages": list(turns), **columns}, findings)


TWO_ROUNDS = (user("Bus?"), reply("Nine."), user("Train?"), reply("Ten."))
LOOKUP = (
    user("Fare?"),
    reply(None, tool_calls=[call({"to": "Ayr"})]),
    {"role": "tool", "content": "4"},
    reply("Four."),
)


def test_the_targets_are_every_reply_and_the_token_that_ends_it():
    assert rows(PLAIN, *TWO_ROUNDS) == [
        "user Bus?<|end|>assistant [[Nine.<|end|>]]user Train?<|end|>assistant [[Ten.<|end|>]]"
    ]


def test_a_template_without_an_end_token_gets_one_at_the_end():
    assert rows(template(end=" "), *TWO_ROUNDS) == ["user Bus? assistant [[Nine. ]]user Train? assistant [[Ten. </s>]]"]


def test_replies_may_end_with_three_different_tokens_and_generating_stops_at_two():
    last = "loop.last and m.role == 'assistant' and not add_generation_prompt"
    source = template(
        "{{ m.content }}" + CALLS, "{{ '<|call|>' if m.tool_calls else '<|bye|>' if " + last + " else '<|end|>' }}"
    )
    assert rows(source, *TWO_ROUNDS) == [
        "user Bus?<|end|>assistant [[Nine.<|end|>]]user Train?<|end|>assistant [[Ten.<|bye|>]]"
    ]
    findings = Findings()
    assert rows(source, *LOOKUP, findings=findings) == [
        'user Fare?<|end|>assistant [[fare{"to": "Ayr"}<|call|>]]tool 4<|end|>assistant [[Four.<|bye|>]]'
    ]
    assert tokenizer_for(source).convert_ids_to_tokens(findings.stop_tokens) == ["<|call|>", "<|bye|>"]


def test_where_nothing_closes_a_reply_the_next_turns_token_ends_it():
    source = (
        "{% for m in messages %}{{ {'user': '<|u|>', 'assistant': '<|a|>', 'tool': '<|t|>'}[m.role] }}{{ m.content }}"
    )
    source += CALLS + "{% endfor %}{{ '<|a|>' if add_generation_prompt }}"
    assert rows(source, *LOOKUP) == ['<|u|>Fare?<|a|>[[fare{"to": "Ayr"}<|t|>]]4<|a|>[[Four.<|u|>]]']


@pytest.mark.parametrize("source", [CALLING, CALLING.replace(" | tojson", "")])
@pytest.mark.parametrize("arguments", [{"to": "Ayr"}, '{"to":"Ayr"}'])
def test_arguments_are_written_as_json_however_they_come_and_the_template_wants_them(source, arguments):
    (row,) = rows(source, user("Fare?"), reply(None, tool_calls=[call(arguments)]))
    assert row == 'user Fare?<|end|>assistant [[fare{"to": "Ayr"}<|end|>]]'


def test_an_empty_list_of_calls_is_no_call():
    source = template("{{ 'calling' if m.tool_calls is defined else m.content }}")
    assert rows(source, user("Bus?"), reply("Nine.", tool_calls=[])) == ["user Bus?<|end|>assistant [[Nine.<|end|>]]"]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"training": "false"}])
def test_a_reply_of_weight_zero_is_only_context(mark):
    (row,) = rows(PLAIN, user("Bus?", weight=0), reply("Six.", **mark), user("No."), reply("Nine.", weight=1.0))
    assert row == "user Bus?<|end|>assistant Six.<|end|>user No.<|end|>assistant [[Nine.<|end|>]]"


def test_reasoning_that_the_template_drops_is_a_target():
    assert rows(template(FORGETFUL), user("Bus?"), reply("<think>A weekday.</think>Nine.")) == [
        "user Bus?<|end|>assistant [[<think>A weekday.</think>Nine.<|end|>]]"
    ]


def test_each_reply_gets_a_row_where_earlier_reasoning_is_dropped():
    opening = template(FORGETFUL, ask=ASK.replace("assistant ", "assistant <think>"))
    turns = user("Bus?"), reply("<think>Early.</think>Nine."), user("Train?"), reply("Later.</think>Ten.")
    assert rows(opening, *turns) == [
        "user Bus?<|end|>assistant <think>[[Early.</think>Nine.<|end|>]]",
        "user Bus?<|end|>assistant Nine.<|end|>user Train?<|end|>assistant <think>[[Later.</think>Ten.<|end|>]]",
    ]
    assert rows(opening, *TWO_ROUNDS[:2]) == ["user Bus?<|end|>assistant <think>[[\n</think>\n\nNine.<|end|>]]"]


def test_a_reply_follows_the_prompt_that_it_gets_at_inference():
    source = (
        "{% for m in messages[1:] %}{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content }}"
        "{{ '<|end|>' if m.role == 'assistant' else '<|go|>' }}{% endfor %}"
    )
    assert rows(source, {"role": "system", "content": "Be curt. "}, *TWO_ROUNDS) == [
        "Be curt. Bus?<|go|>[[Nine.<|end|>]]",
        "Bus?<|go|>Nine.<|end|>Be curt. Train?<|go|>[[Ten.<|end|>]]",
    ]


def test_an_opening_turn_of_the_assistant_is_a_reply():
    assert rows(PLAIN, reply("Hello."), *TWO_ROUNDS[:2])[0].startswith("assistant [[Hello.<|end|>]]user")


def test_a_reply_that_repeats_the_question_is_found_in_its_own_turn():
    assert rows(PLAIN, user("user"), reply("user")) == ["user user<|end|>assistant [[user<|end|>]]"]


def test_qwen3_with_two_calls_and_a_later_question():
    turns = [*LOOKUP[:3], reply(None, tool_calls=[call({"to": "Wick"})]), *LOOKUP[2:], *TWO_ROUNDS[:2]]
    targets = [row.partition("[[")[2].partition("]]")[0] for row in rows(real_templates()["qwen3"].read_text(), *turns)]
    calls = [f'<tool_call>\n{{"name": "fare", "arguments": {{"to": "{to}"}}}}\n</tool_call>' for to in ("Ayr", "Wick")]
    assert targets == [f"<think>\n\n</think>\n\n{words}<|im_end|>" for words in (*calls, "Four.", "Nine.")]


@pytest.mark.parametrize(
    ("source", "turns", "columns", "cause"),
    [
        (PLAIN, LOOKUP, {}, "leaves out a tool call of turn 2"),
        (PLAIN, TWO_ROUNDS, {"tools": [{"name": "Bus"}]}, "leaves out the list of tools"),
        (PLAIN, TWO_ROUNDS, {"documents": [{"text": "A timetable"}]}, "leaves out the documents"),
        (PLAIN, [user("Bus?"), reply("Nine.", thinking="Early.")], {}, "has no place for a reply's reasoning"),
        (template("{{ m.content if m.role != 'system' }}"), TWO_ROUNDS, {"system": "Bus"}, r"turn 1 \(system\)"),
        (template("{{ m.content[:12] }}"), [user("Bus?"), reply("Nine or maybe ten")], {}, "the text of turn 2"),
        ("{{ messages and raise_exception('Roles must alternate') }}", TWO_ROUNDS, {}, "conversation: Roles must"),
    ],
)
def test_what_a_template_would_lose_is_refused_with_the_remedy(source, turns, columns, cause):
    with pytest.raises(InputError, match=f"{cause}.*data.template"):
        rows(source, *turns, **columns)


def test_a_row_sets_template_variables_but_never_the_template():
    source = "{{ mood }} " + PLAIN
    assert rows(source, *TWO_ROUNDS, chat_template_kwargs={"mood": "calm"})[0].startswith("calm user")
    with pytest.raises(InputError, match="cannot set chat_template"):
        rows(source, *TWO_ROUNDS, chat_template_kwargs={"chat_template": "x"})


def test_what_changes_nothing_is_named():
    findings = Findings()
    turns = user("Bus?", name="Kim", mood="calm"), reply(""), user("Well?"), reply("Nine."), user("Thanks.")
    rows(template("{{ m.name }}{{ m.content }}"), *turns, findings=findings, id=7, chat_template_kwargs={"tone": 1})
    assert sorted(findings.unused) == [
        "empty replies",
        "the column 'id'",
        "the field 'mood' of user turns",
        "the template variable 'tone'",
        "turns after a conversation's last reply",
    ]


@pytest.mark.parametrize("form", ["%d %b %Y", "%-d %B, 100%% on %A", "%Y-%m-%d %H:%M", "no date"])
def test_a_date_is_written_as_python_would(form):
    template = with_date("\n{{ strftime_now is defined and strftime_now(messages[0].content) }}", date(2031, 3, 4))
    written = load_tokenizer(None, template).apply_chat_template([user(form)], tokenize=False)
    assert written == "\n" + date(2031, 3, 4).strftime(form)


def test_the_template_is_told_the_runs_date():
    tokenizer = tokenizer_for("{{ strftime_now('%d %b %Y %H:%M') }} " + PLAIN)
    (row,) = shown(Encoder(DataConfig(), lambda: tokenizer, date(2020, 2, 3)), {"messages": list(TWO_ROUNDS)})
    assert row.startswith("03 Feb 2020 00:00 user")


@pytest.mark.slow
def test_a_long_conversation_is_rendered_only_as_far_as_it_is_trained():
    encoder = encoder_for(PLAIN)
    (row,) = encoder.encode({"messages": list(TWO_ROUNDS) * 5000}, 100, Findings())
    (short,) = encoder.encode({"messages": list(TWO_ROUNDS) * 3}, 1000, Findings())
    assert 100 < len(row.input_ids) < 400
    assert row.labels[:100].tolist() == short.labels[:100].tolist()


@pytest.mark.hub
def test_a_real_template_is_used_as_at_inference():
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    real = Encoder(DataConfig(), lambda: tokenizer)
    turns = [user("Hi"), reply("Hello there"), user("Again"), reply("Hello there again")]
    (row,) = real.encode({"messages": turns}, 100, Findings())
    assert row.input_ids.tolist() == tokenizer.apply_chat_template(turns)["input_ids"]
    assert sum(row.labels != -100) == 7
    assert real.show(row.input_ids, row.labels, True).endswith(r"assistant\n[[Hello there again<|im_end|>]]\n")
