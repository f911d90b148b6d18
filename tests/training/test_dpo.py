"""Preference tuning, against TRL's trainer."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from megatrain import InputError, RowEncoder
from megatrain.training.job import prepare
from tests.command import composed, run_in_process, write_rows
from tests.data.loading import real_templates, tokenizer_for
from tests.reference import saved_model

TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"  # noqa: E501
SUMS = [(f"{n} + {n * n}?", f"It is {n + n * n}.", f"{n}{n * n}, or so I would guess."[: 6 + 2 * n]) for n in range(8)]


def turn(role, content):
    return [{"role": role, "content": content}]


def as_turns(prompt, chosen, rejected):
    return {
        "prompt": turn("user", prompt),
        "chosen": turn("assistant", chosen),
        "rejected": turn("assistant", rejected),
    }


@pytest.fixture
def dpo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = tokenizer_for(TEMPLATE)
    saved_model("model", vocab_size=len(tokenizer), max_position_embeddings=128)
    tokenizer.save_pretrained("model")
    write_rows(tmp_path / "pairs.jsonl", [as_turns(*row) for row in SUMS])
    common = ("model.path=model", "data.path=pairs.jsonl", "train.loss=dpo", "train.batch_size=4", "train.steps=5")
    return lambda *overrides: run_in_process(*common, "train.dtype=fp32", "optim.lr=1e-3", *overrides)


@pytest.mark.slow
def test_losses_and_weights_equal_those_of_trl(dpo):
    real_templates()
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    class InOrder(DPOTrainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    record = dpo("data.shuffle=false", "train.dpo_beta=0.3", "optim.eps=1e-6", "export_dir=tuned")
    start = AutoModelForCausalLM.from_pretrained("model").state_dict()
    arguments = DPOConfig(
        output_dir="trl",
        beta=0.3,
        learning_rate=1e-3,
        adam_epsilon=1e-6,
        weight_decay=0.01,
        lr_scheduler_type="constant",
        per_device_train_batch_size=4,
        max_steps=5,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to=[],
    )
    pairs = Dataset.from_list([as_turns(*row) for row in SUMS])
    trainer = InOrder("model", args=arguments, train_dataset=pairs, processing_class=tokenizer_for(TEMPLATE))
    trainer.train()
    for ours, name in (
        (record.losses, "loss"),
        (record.grad_norms, "grad_norm"),
        (record.reward_margins, "rewards/margins"),
    ):
        assert ours == pytest.approx([step[name] for step in trainer.state.log_history[:5]], rel=1e-4, abs=2e-5)
    assert record.reward_accuracies[1:] == [step["rewards/accuracies"] for step in trainer.state.log_history[1:5]]
    assert record.losses[-1] < record.losses[0] / 2
    tuned = AutoModelForCausalLM.from_pretrained("tuned").state_dict()
    for name, theirs in trainer.model.state_dict().items():
        assert (tuned[name] - theirs).norm() <= 1e-3 * (theirs - start[name]).norm(), name


@pytest.mark.slow
def test_a_resumed_run_keeps_its_reference_and_is_bit_identical(dpo):
    config = json.loads((path := Path("model/config.json")).read_text())
    path.write_text(json.dumps({**config, "attention_dropout": 0.3}))
    same = ("checkpoint.dir=saves", "checkpoint.every=1", "checkpoint.keep=9", "data.holdout=0.25")
    unbroken = dpo(*same)
    assert unbroken.eval_reward_margins[0] == 0
    assert unbroken.reward_margins[0] == pytest.approx(0, abs=1e-5)
    assert unbroken.metrics == {"reward_margin": unbroken.reward_margins, "reward_accuracy": unbroken.reward_accuracies}
    for step in range(2, 6):
        shutil.rmtree(f"saves/step-{step:08d}")
    resumed = dpo(*same)
    assert (resumed.losses, resumed.eval_losses[-1]) == (unbroken.losses[1:], unbroken.eval_losses[-1])
    assert (
        "train.loss" in dpo(*same, "train.loss=sft", "data.prompt_column=prompt", "data.response_column=chosen").error
    )


def test_dpo_has_a_lower_default_rate_and_no_dropout(dpo):
    given = ("model.path=model", "data.path=pairs.jsonl", "train.loss=dpo")
    job = prepare(composed(*given), lambda **_: None)
    assert (job.config.optim.lr, job.settings.lr, job.settings.dropout) == (1e-6, 1e-6, False)
    assert prepare(composed(*given, "optim.lr=1e-5"), lambda **_: None).settings.lr == 1e-5


def test_every_form_of_a_pair_gives_the_same_rows():
    encode, (prompt, chosen, rejected) = RowEncoder(tokenizer_for(TEMPLATE), 64, pairs=True), SUMS[2]
    whole = {
        side: turn("user", prompt) + turn("assistant", text)
        for side, text in (("chosen", chosen), ("rejected", rejected))
    }
    forms = [
        {"Prompt": prompt, "Chosen": chosen, "Rejected": rejected},
        whole,
        {"prompt": prompt, **whole},
        {key: json.dumps(value) for key, value in as_turns(*SUMS[2]).items()},
        {
            "conversations": [{"from": "human", "value": prompt}],
            "chosen": {"from": "gpt", "value": chosen},
            "rejected": {"from": "gpt", "value": rejected},
        },
    ]
    expected = encode([as_turns(*SUMS[2])])
    assert [encode.tokenizer.decode(row[row >= 0]) for row in expected.labels] == [f"{chosen}</s>", f"{rejected}</s>"]
    for form in forms:
        assert [row.tolist() for row in encode([form]).labels] == [row.tolist() for row in expected.labels], form
    with pytest.raises(InputError, match="DPO needs chosen and rejected"):
        encode([{"prompt": prompt, "completion": chosen}])
