"""`task=plan`: prints what a model needs under each system."""

import textwrap
from dataclasses import replace

import pandas as pd

from megatrain.bench.forecasts.estimates import MOST_ROWS, Estimate
from megatrain.bench.forecasts.projection import Projection, project
from megatrain.config.schema import Config, as_overrides
from megatrain.optim.formats import layout_for
from megatrain.planning.planner import Planner
from megatrain.training.write_rows import print_told


def print_plan(config: Config) -> None:
    projection = project(config, print_told)
    decoder, settings, rates = projection.decoder, projection.settings, projection.rates
    rows, run = [_cells(estimate, projection.most_tokens) for estimate in projection.estimates], ""
    if whole := projection.whole:
        for row, estimate in zip(rows, projection.estimates, strict=True):
            row |= _cells(whole.of_mean_step(estimate), whole.counted_tokens)
            row["Hours"] = f"{sum(seconds) / 3600:,.3g}" if (seconds := whole.seconds(estimate)) else "-"
        sentences = (
            whole.size(),
            whole.time_and_disk(projection.chosen),
            "In the table, memory is for the largest step, and times are for the mean one.",
        )
        run = textwrap.fill(" ".join(sentences), 110) + "\n"
    note = (
        "Every figure is projected, not measured. A system that lacks host memory is timed as if it had enough. The "
        "largest batch is for one pass through the model; a larger one is split. Times assume "
        f"rates.tflops={rates.flops / 1e12:g}, rates.bandwidth_gb={rates.memory_bytes / 1e9:g}, "
        f"rates.link_gb={rates.link_bytes / 1e9:g} and "
        f"rates.update_billions={rates.updates / 1e9:g}, and the defaults were measured on Hopper GPUs with 16 cores."
    )
    if settings.ranks:
        note += (
            f" Memory is for each of the {settings.ranks} ranks, and a machine's ranks divide its host budget. "
            f"Ranks are assumed to exchange {rates.peer_bytes / 1e9:g} GB a second (rates.peer_gb within a machine, "
            "and rates.network_gb between machines). No run on several GPUs has been measured."
        )
    if not decoder.abilities.known_memory:
        note += " GPU memory is only a guess for this family. A run first measures its layers, and plans from that."
    ladder = "" if settings.fold else _ladder(projection, config.system.placement)
    print(
        f"{config.model.name}: {decoder.parameters:,} parameters in {len(decoder.layers):,} layers, "
        f"{settings.batch_size:,} rows of {settings.seq_len:,} tokens a step, {settings.dtype}\n"
        f"{run}{projection.budgets}\n\n"
        f"{pd.DataFrame(rows).set_index('System').rename_axis(None).to_string()}\n\n{ladder}{textwrap.fill(note, 110)}"
    )


def _ladder(projection: Projection, placement: str) -> str:
    planner = Planner(projection.decoder.size(), projection.resources, layout_for)
    settings, rates = replace(projection.settings, placement=placement), projection.rates
    found = [each._replace(changes=as_overrides(each.changes)) for each in planner.alternatives(settings, rates)]
    if not found:
        return "" if planner.fits(settings) else "No setting that stores fewer bytes would fit either.\n\n"
    return "\n".join(["These settings store fewer bytes and would fit, exact ones first:", *map(str, found), "", ""])


def _cells(estimate: Estimate, tokens: float) -> dict[str, str]:
    seconds, batch = estimate.step_seconds, estimate.largest_batch
    return {
        "System": estimate.system,
        "Fits": f"no: {', '.join(estimate.lacking)}" if estimate.lacking else "yes",
        "Host GB": f"{estimate.host_bytes / 1e9:,.1f}",
        "GPU GB": f"{estimate.gpu_bytes / 1e9:,.1f}",
        "Largest batch": f"{batch:,}{'+' if batch >= MOST_ROWS else ''}" if batch else "-",
        "Step seconds": "-" if not seconds else f"{seconds:,.1f}" if seconds >= 10 else f"{seconds:.3g}",
        "Tokens/s": f"{tokens / seconds:,.0f}" if seconds else "-",
        "Limited by": estimate.limit or "-",
    }
