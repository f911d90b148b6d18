"""The place that torchrun or Hydra's Slurm launcher gave this process among a run's ranks."""

import os
from dataclasses import replace

from megatrain.config.schema import Config
from megatrain.errors import InputError
from megatrain.hardware.machine import usable_cores

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def export_submitit_ranks() -> None:
    """Give a job of several tasks the variables that torchrun would."""
    if "SUBMITIT_EXECUTOR" in os.environ:
        import submitit

        if submitit.JobEnvironment().num_tasks > 1:
            submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)


def launched_rank() -> int | None:
    """None unless a launcher started this process as one of several."""
    is_launched = all(name in os.environ for name in RANK_VARIABLES) and int(os.environ["WORLD_SIZE"]) > 1
    return int(os.environ["RANK"]) if is_launched else None


def cores_for_a_rank(ranks: int) -> int:
    """Where Slurm started each rank as a task, the cores that it gave the task are not divided again."""
    is_task = launched_rank() is not None and os.environ.get("SLURM_NTASKS") == os.environ["WORLD_SIZE"]
    given = int(os.environ.get("SLURM_CPUS_PER_TASK", "1")) if is_task else 1
    return max(usable_cores() // ranks, min(usable_cores(), given))


def with_launched_world(config: Config) -> Config:
    parallel = config.parallel
    if launched_rank() is None:
        if parallel.machines > 1:
            raise InputError("A run on several machines is started by torchrun or Slurm. Leave out parallel.machines.")
        return config
    ranks, world = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
    if world % ranks:
        raise InputError(f"Every machine needs as many ranks, but this one has {ranks} of {world}.")
    if parallel.ranks not in (None, ranks) or parallel.machines not in (1, world // ranks):
        raise InputError(f"The launcher started {world} ranks, {ranks} on each machine. Leave out the parallel keys.")
    if config.task != "train":
        raise InputError(f"task={config.task} is one process. Start it without a launcher.")
    return replace(config, parallel=replace(parallel, ranks=ranks, machines=world // ranks))
