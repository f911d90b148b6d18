"""Starts the system that a run asks for."""

from dataclasses import replace

from megatrain.config import SETTING_GROUPS
from megatrain.engine.engine import Engine
from megatrain.errors import DoesNotFit
from megatrain.system import System
from megatrain.training.job import Job


def start_system(job: Job) -> System:
    settings = job.config.settings()
    if job.rows is not None:
        # Memory is planned for the rows that there are, and not for a limit that none of them reaches.
        longest = min(settings.seq_len, -(-job.rows.longest // 64) * 64)
        settings = replace(settings, seq_len=longest, batch_size=min(settings.batch_size, len(job.rows)))
    try:
        return Engine(job.model, settings, weights=job.config.model.path)
    except DoesNotFit as error:
        groups = {**SETTING_GROUPS, "layers": "model"}
        overrides = [
            {f"{groups[name]}.{name}": "null" if value is None else value for name, value in remedy.items()}
            for remedy in error.remedies
        ]
        if not overrides and not job.config.model.path and not job.config.is_tiny:
            overrides = [{"model": "tiny"}]
        raise DoesNotFit(error.shortfall, overrides) from None
