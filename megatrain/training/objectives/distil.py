"""Distillation: the forward KL on the rows' targets, or the reverse KL on the student's own samples."""

from dataclasses import replace

from megatrain import KL, Batch, Objective, StepResult


class Distillation(Objective):
    def step(self, batch: Batch, lr: float) -> StepResult:
        if not self.run.config.train.on_policy:
            return self.engine.step(batch, lr, loss=KL())
        samples = self.sample(batch)
        self.run.keep_samples(samples.for_reading(self.step_number, group=0))
        result = self.engine.step(rows := samples.batch(), lr, loss=KL(reverse=True))
        return replace(result, metrics=samples.metrics(), sampled=samples.work(trained=rows))

    def evaluate(self, batch: Batch) -> dict[str, float]:
        if not self.run.config.train.on_policy:
            return {"loss": self.engine.evaluate(batch, loss=KL())}
        samples = self.sample(batch, evaluating=True)
        return {**samples.metrics(), "loss": self.engine.evaluate(samples.batch(), loss=KL(reverse=True))}
