"""Supervised fine-tuning: the mean negative log-probability of the targets, which every system computes by itself."""

from megatrain import Batch, Objective, StepResult


class Supervised(Objective):
    needs_engine = False

    def step(self, batch: Batch, lr: float) -> StepResult:
        return self.engine.step(batch, lr)

    def evaluate(self, batch: Batch) -> dict[str, float]:
        return {"loss": self.engine.evaluate(batch)}
