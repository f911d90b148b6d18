"""What each of several real processes checks. test_exactness.py starts them."""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from megatrain import Batch, Engine, InputError, Settings
from megatrain.hardware.ranks import Ranks, join
from megatrain.programs.generating import generator
from megatrain.runtime import fp8_products
from megatrain.runtime.streams import Streams
from tests.model import survey
from tests.model.small import small
from tests.programs.test_exactness import force_policy
from tests.programs.test_freezing import frozen_model
from tests.programs.test_own_loss import joined, plain_log_probabilities
from tests.programs.test_prefixes import random_tree
from tests.reference import (
    ROWS,
    WIDTH,
    PlainTrainer,
    assert_same_gradients,
    assert_same_loss_and_gradients,
    assert_trains_like,
    small_config,
    uneven_batch,
)

HOST = {"placement": "host"}
CHOICES = [
    ("llama", {"resident_units": 3}, {}),
    ("llama", {}, {**HOST, "accumulation_size": 1, "checkpoint_interval": 2, "weight_slots": 1, "gradient_slots": 1}),
    ("qwen2", {"cached_layers": 2}, {**HOST, "pack": True, "uncheckpointed_layers": 4, "depth_first_size": 1}),
    (
        "qwen2",
        {"optimizer_on_disk": 4, "weights_on_disk": 3, "gradients_on_disk": 5},
        {**HOST, "freeze": ["*.mlp.up*", "*.layers.3.*"]},
    ),
    ("qwen2", {}, {**HOST, "slice_tokens": 4, "offloaded_layers": 2}),
    ("mixtral", {}, {**HOST, "micro_batch_size": 1}),
    ("mixtral", {}, {"accumulation_size": 1}),
]


def batches(step):
    """In the second step, some ranks have no row."""
    return uneven_batch(step, rows=(ROWS, 1, ROWS - 1)[step % 3])


class Cases:
    def __init__(self, shared, ranks, device):
        self.shared, self.ranks, self.device = shared, ranks, device
        self.own = shared / f"{ranks.count}-{ranks.index}"
        self.model = shared / "model"

    def saved(self, family, frozen=()):
        """transformers writes it on the first rank alone."""
        model = frozen_model(self.model, family, frozen)
        self.ranks.gather(None)
        return model

    def engine(self, model, alone=False, **settings):
        common = {"batch_size": ROWS, "seq_len": WIDTH, "lr": 1e-2, "weight_decay": 0.1, "dtype": "fp32"}
        ranks = None if alone else self.ranks.count
        return Engine(model, Settings(**common | settings, device=self.device, ranks=ranks, disk_dir=self.own))

    def every_plan_trains_like_pytorch(self):
        for family, policy, settings in CHOICES:
            model = self.saved(family, settings.get("freeze", []))
            with pytest.MonkeyPatch.context() as patch:
                force_policy(patch, **policy)
                with self.engine(self.model, **settings) as engine:
                    assert_trains_like(engine, model, batches=batches)

    def an_fp32_router_is_joined_from_all_ranks_without_rounding(self):
        config = small("ernie4_5_moe", hidden_size=64, moe_num_experts=64, num_hidden_layers=2)
        survey.save(config, self.model)  # on transformers 5.17, this family has no random start
        self.ranks.gather(None)
        name, seen = "model.layers.1.mlp.gate", []
        for freeze in ([], ["*.gate.weight"]):
            with self.engine(self.model, dtype="bf16", freeze=freeze, **HOST) as engine:
                router = engine._decoder.model.get_submodule(name)
                router.register_forward_pre_hook(lambda module, _: seen.append(module.weight.detach().cpu().clone()))
                master = dict(engine.named_weights())[f"{name}.weight"]
                engine.step(batches(0))
                assert torch.equal(seen[-1], master) and not torch.equal(master, master.bfloat16().float())

    def the_update_in_backward_trains_like_pytorch(self):
        plain = PlainTrainer(self.saved("qwen2"), 1e-2, 0.1, clip=0, eps=1e-4)
        with self.engine(self.model, update_in_backward=True, clip=0, eps=1e-4, **HOST) as engine:
            for step in range(4):
                result = engine.step(batches(step))
                assert (result.loss, result.grad_norm) == pytest.approx(plain.step(batches(step))[:2], rel=2e-5)

    def a_weighted_loss_equals_that_of_one_process(self):
        batch, found = uneven_batch(0), []
        for alone in (True, False):
            with self.engine(small_config(), alone) as engine:
                rows = engine.log_probabilities(batch)
                result = engine.step(Batch(batch.input_ids, batch.labels, [row.sin() for row in rows]))
                found.append([*torch.cat(rows).tolist(), result.loss, result.grad_norm, engine.evaluate(batch)])
        assert found[1] == pytest.approx(found[0], rel=1e-4)

    def a_loss_that_joins_rows_equals_that_of_one_process(self):
        """First with groups whose rows alternate, then with one group, which leaves the other ranks no row."""
        plain = uneven_batch(0)

        def loss(rows, log_probabilities):
            sums = dict(zip(rows, (values.sum() for values in log_probabilities), strict=True))
            members = [[row for row in range(ROWS) if groups[row] == group] for group in {groups[row] for row in rows}]
            return sum((sum((row + 1) * sums[row] for row in each) / 100).square() for each in members)

        with self.engine(small_config()) as engine, self.engine(small_config(), alone=True) as alone:
            for groups in ([row % 2 for row in range(ROWS)], [0 for _ in range(ROWS)]):
                batch = Batch(plain.input_ids, plain.labels, groups=groups)
                ours, theirs = (each.backward(batch, loss=loss) for each in (engine, alone))
                assert (ours.loss, ours.grad_norm) == pytest.approx((theirs.loss, theirs.grad_norm), rel=1e-4)
                torch.testing.assert_close(ours.log_probabilities, theirs.log_probabilities, rtol=1e-4, atol=1e-5)
                assert_same_gradients(dict(engine.named_gradients()), dict(alone.named_gradients()))

    def shared_prefixes_train_like_pytorch(self):
        """With a window, with a router's loss, and with equal rows, which leave the other ranks nothing to add."""
        for family in ("qwen2", "mixtral"):
            model, tree = self.saved(family), random_tree(1)
            with self.engine(self.model, share_prefixes=True, **HOST) as engine:
                for batch in (tree, Batch([tree.input_ids[0]] * ROWS)):
                    assert_same_loss_and_gradients(engine, model, batch)
                assert sum(engine.backward(tree).shared.prefixes) > 0
                expected = plain_log_probabilities(model, tree)
                torch.testing.assert_close(engine.log_probabilities(tree), expected)
                if family == "qwen2":
                    model.zero_grad()
                    joined(range(ROWS), expected).backward()
                    engine.backward(tree, loss=joined)
                    gradients = {name: weight.grad for name, weight in model.named_parameters()}
                    assert_same_gradients(dict(engine.named_gradients()), gradients)

    def adapters_train_and_resume_as_they_do_alone(self):
        if self.ranks.count != 3:  # importing peft takes each rank seconds, so only the slow test does
            return
        self.saved("mixtral")
        settings, folder = {"lora_rank": 2, "eps": 1e-4, **HOST}, self.shared / f"adapters-{self.ranks.count}"
        with self.engine(self.model, **settings) as engine, self.engine(self.model, alone=True, **settings) as alone:
            for step in range(2):
                assert engine.step(batches(step)).loss == pytest.approx(alone.step(batches(step)).loss, rel=1e-5)
            engine.save(folder)
            engine.step(batches(2))
            engine.resume(folder)
            torch.testing.assert_close(dict(engine.named_weights()), dict(alone.named_weights()), rtol=0, atol=1e-4)

    def narrow_state_is_divided_and_moves_between_counts(self):
        config = small_config(hidden_size=128, intermediate_size=250, vocab_size=500, num_hidden_layers=2)
        narrow = {"dtype": "bf16", "moments": "int8", "weights": "bf16", "freeze": ["*.k_proj.*"], **HOST}
        with self.engine(config, **narrow) as engine, self.engine(config, alone=True, **narrow) as alone:
            assert engine.state_bytes == pytest.approx(alone.state_bytes / self.ranks.count, rel=0.1)
            for step in range(3):
                assert engine.step(batches(step)).loss == pytest.approx(alone.step(batches(step)).loss, rel=2e-3)
            saved = engine.save(self.shared / f"narrow-{self.ranks.count}")
            for turn in range(self.ranks.count):  # a folder has one user at a time
                if turn == self.ranks.index:
                    alone.resume(saved.parent)
                self.ranks.gather(None)
            whole = {key: values.flatten() for part in alone.state_parts() for key, values in part.items()}
            for key, values in (item for part in engine.state_parts() for item in part.items()):
                name, _, start = key.partition("@")
                assert torch.equal(whole[name][int(start or 0) :][: values.numel()], values.flatten()), key

    def fp8_stays_near_one_process(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(fp8_products, "check_available", lambda _: None)
            narrow = {"dtype": "bf16", "fp8": True, "micro_batch_size": 1, "pack": True}
            with self.engine(small_config(), **narrow) as engine, self.engine(small_config(), True, **narrow) as alone:
                ours, theirs = (each.backward(batches(0)) for each in (engine, alone))
        assert (ours.loss, ours.grad_norm) == pytest.approx((theirs.loss, theirs.grad_norm), rel=1e-4)

    def a_run_goes_on_from_another_count(self):
        """Each world takes two more steps from the last one's checkpoint, and exports."""
        plain = PlainTrainer(self.saved("qwen2"), 1e-2, 0.1, eps=1e-4)
        with self.engine(self.model, eps=1e-4, **HOST) as engine:
            done = engine.resume(self.shared / "saves")
            expected = [plain.step(batches(step))[:2] for step in range(done + 2)]
            for step in range(done, done + 2):
                result = engine.step(batches(step))
                assert (result.loss, result.grad_norm) == pytest.approx(expected[step], rel=2e-5)
            engine.save(self.shared / "saves")
            engine.export(self.shared / "tuned")
            with pytest.raises(Exception, match="where the model, its adapter or its tokenizer comes from"):
                engine.export(self.model)
        tuned = AutoModelForCausalLM.from_pretrained(self.shared / "tuned")
        torch.testing.assert_close(tuned.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-4)

    def every_rank_gets_every_reply(self):
        """Ranks end at different times, and with one prompt some have nothing to do."""
        prompts, config = [[3, 4, 5], [6], [7, 8]], small_config(num_hidden_layers=2)
        with self.engine(config, alone=True) as alone:
            expected = alone.generate(prompts, [2, 5, 1], samples=2, seed=1)
        with self.engine(config) as engine, pytest.MonkeyPatch.context() as patch:
            assert engine.generate(prompts, [2, 5, 1], samples=2, seed=1) == expected
            patch.setattr(generator, "holding_bytes", lambda _, __, unit: 1e15 * (unit.name != "layer 1"))
            assert engine.generate(prompts, [2, 5, 1], samples=2, seed=1) == expected
            assert engine.generate(prompts[:1], 2, samples=2, seed=1) == expected[:2]

    def what_cannot_be_divided_is_refused(self):
        with pytest.raises(InputError, match="cannot be used with Adafactor"):
            self.engine(small_config(), optimizer="adafactor")
        if self.ranks.count > 1:
            with self.engine(small_config()) as engine, pytest.raises(InputError, match="shared file system"):
                engine.save(self.own / "saves")


def delay_copies():
    copy = Streams._copy

    def late_copy(self, stream, *given):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(5_000_000)
        return copy(self, stream, *given)

    Streams._copy = late_copy


if __name__ == "__main__":
    shared, rank, count, device = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    transformers.logging.disable_progress_bar()
    join(rank, count, count, str(shared / f"store-{count}"), 120)
    if device == "cuda":
        delay_copies()
    cases = Cases(shared, Ranks(count), device)
    for name in vars(Cases):
        if not name.startswith("_") and name not in ("saved", "engine"):
            print(f"rank {rank} of {count}: {name}", flush=True)  # says where a hang was
            getattr(cases, name)()
    del cases
    torch.distributed.destroy_process_group()  # or one of gloo's threads could still be running as Python exits
