"""Compares a resumed run's settings with those of the run that saved. `Identity` has those that may never change."""

from typing import Any

from megatrain.config.schema import Config, dotted
from megatrain.errors import InputError, notify
from megatrain.saving.checkpoint import Checkpoint

_OF_TRAINING = (
    *("optim.", "train.dtype", "train.dpo_beta", "model.router_loss"),
    *("train.reward", "train.samples", "train.teacher", "train.on_policy"),
    *("system.weights", "system.fp8"),
)
_OTHERS = ("train.", "checkpoint.every", "checkpoint.keep", "generation.", "system.update_in_backward")


def noted_settings(config: Config) -> dict[str, Any]:
    """The settings that a checkpoint notes: those that decide what is trained and kept, but not the placement."""
    return {key: value for key, value in dotted(config).items() if key.startswith((*_OF_TRAINING, *_OTHERS))}


def check_resumed(latest: Checkpoint, config: Config) -> None:
    """Name each setting that changed. With no step left to run, refuse one that would have changed the weights."""
    before, now = latest.notes.settings, noted_settings(config)
    changed = {
        key: f"{key} was {_shown(before[key])}, and is now {_shown(value)}"
        for key, value in now.items()
        if before.get(key, value) != value
    }
    if latest.manifest.step == config.train.steps:
        steps_set_the_rate = config.optim.schedule != "constant" or config.optim.warmup_ratio
        binding = (*_OF_TRAINING, "train.steps") if steps_set_the_rate else _OF_TRAINING
        if unmet := [change for key, change in changed.items() if key.startswith(binding)]:
            raise InputError(
                f"{latest.path} has finished, so no step would run with the new settings: {'; '.join(unmet)}. Use "
                "another checkpoint.dir to train anew, more train.steps to go on, or task=export for its model."
            )
    if changed:
        notify(f"Settings have changed since {latest.path.name} was saved: {'; '.join(changed.values())}.")
    elif not before and latest.manifest.step == config.train.steps:
        notify(f"{latest.path} has finished, and holds no settings. This run's train and optim keys never ran.")
    if latest.notes.diverged:
        notify(f"The run had diverged by {latest.path.name}. Move that checkpoint away to resume from an earlier one.")


def _shown(value: object) -> object:
    return "not set" if value is None else value
