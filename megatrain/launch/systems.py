"""Starts the system that a run asks for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from megatrain.baselines.plain import Setup
from megatrain.config.schema import as_overrides
from megatrain.engine import Engine
from megatrain.errors import DoesNotFit
from megatrain.hardware.devices import free_resources
from megatrain.hardware.ranks import ALONE, Ranks
from megatrain.optim.formats import layout_for
from megatrain.planning.choices import conflict
from megatrain.planning.planner import Planner
from megatrain.programs.fitting import planner_for
from megatrain.system import Limits, System
from megatrain.training.job import Job
from megatrain.training.teachers import teacher_model


def start_system(job: Job, scratch: Path, limits: Limits | None, ranks: Ranks = ALONE) -> System:
    settings, system = job.settings, job.config.system
    if system.name == "megatrain":
        with _naming_keys(job):
            return Engine(job.model, settings, weights=job.config.model.source, teacher=teacher_model(job.config))

    # Each library is imported only by the run that uses it.
    setup = Setup(job.model, job.config.model.source, settings, job.device, job.decoder.dtype, scratch, None)
    if limits:
        setup = replace(setup, micro_batch_limit=limits["rows"], uncheckpointed_limit=limits["layers"])
    if ranks.is_joined:
        setup = replace(setup, ranks=ranks, gpu_bytes=ranks.least(free_resources(job.device), job.device).gpu_bytes)
    if system.name.startswith("native"):
        from megatrain.baselines.native import Native

        return Native(setup, system)
    if system.name.startswith("fsdp"):
        from megatrain.baselines.fsdp import Fsdp

        return Fsdp(setup, system)
    if system.name == "trl":
        from megatrain.baselines.grpo_trainer import Trl

        return Trl(setup, job.config.train.samples or 1, job.config.generation)
    from megatrain.baselines.zero import Zero

    return Zero(setup, system)


def check_fits(job: Job, ranks: Ranks = ALONE) -> None:
    """Refuse a model that cannot fit from its shapes alone, before any of its weights is downloaded."""
    if job.config.system.name == "megatrain" and job.config.model.path:
        with _naming_keys(job):
            planner = planner_for(job.decoder, job.settings, job.device, ranks)
            if not planner.fits(job.settings):
                planner.plan(job.settings)


@contextmanager
def _naming_keys(job: Job) -> Iterator[None]:
    """Give a refusal's remedies as the keys that a user types."""
    try:
        yield
    except DoesNotFit as error:
        overrides = [as_overrides(remedy) for remedy in error.other_remedies]
        alternatives = [found._replace(changes=as_overrides(found.changes)) for found in error.alternatives]
        if job.rows is None and _fits_folded(job):  # random tokens, so the run is for measuring
            overrides.append({"system.placement": "host", "model.fold": 2})
        if not overrides and not alternatives and not job.config.model.path and not job.config.is_tiny:
            overrides = [{"model": "tiny"}]
        raise DoesNotFit(error.shortfall, overrides, alternatives) from None


def _fits_folded(job: Job) -> bool:
    if job.settings.fold or job.config.exports or job.config.checkpoint.dir:
        return False
    folded = replace(job.settings, placement="host", fold=2)
    return not conflict(folded) and Planner(job.decoder.size(), free_resources(job.device), layout_for).fits(folded)
