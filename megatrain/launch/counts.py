"""A step's tokens and arithmetic, for the record."""

from megatrain.model.flops import FlopCounter
from megatrain.training.events import Step
from megatrain.training.job import Job


class WorkCounter:
    def __init__(self, job: Job) -> None:
        self._student = FlopCounter(job.decoder)
        self._teacher = FlopCounter(job.teacher.decoder) if job.teacher else None

    def of(self, step: Step) -> dict[str, int]:
        """A step that generates counts its new tokens, and the arithmetic of drawing them too."""
        shared, sampled = step.result.shared, step.result.sampled
        trained = sampled.trained if sampled else step.batch
        flops = self._student.count(trained, shared)
        flops += self._teacher.forward(trained, shared) if self._teacher else 0
        if sampled:
            tokens = sampled.rows.targets
            flops += self._student.forward(sampled.rows, sampled.shared)
            return {"tokens": tokens, "computed_tokens": tokens, "flops": flops}
        computed = trained.tokens - sum(shared.prefixes if shared else ())
        return {"tokens": trained.tokens, "computed_tokens": computed, "flops": flops}
