"""The paper's tables: their shapes, their values, and which of our runs belong in each."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import pandas as pd

from megatrain.bench.forecasts.peers import host_gb
from megatrain.bench.report.runs import UNTUNED

CITATION = (
    'The paper is "MegaTrain: Full Precision Training of 100B+ Parameter Large Language Models on a Single GPU" (Yuan '
    "et al., arXiv 2604.05091). Its values here are second-hand: they come from published summaries. Unless noted, "
    "they are from a GH200."
)
SPEED_UP = 1.84  # over ZeRO-3 at 14B
# With any of these keys, a run is not one of the paper's shapes on full rows and one GPU.
_OTHER_WORKLOADS = {
    "model.path",
    "model.width",
    "model.freeze",
    "model.lora_rank",
    "data.path",
    "data.lengths",
    "parallel.ranks",
}
PARAMETERS = {
    "7b": 7_615_616_512,
    "14b": 14_770_033_664,
    "32b": 32_763_876_352,
    "72b": 72_706_203_648,
    "120b": 116_829_156_672,
}
_SWITCHES = {
    ("weight_slots", 1): "no double buffering",
    ("gradient_slots", 1): "no gradient buffers",
    ("overlap_update", False): "no update overlap",
    ("compile", False): "no compilation",
}


@dataclass(frozen=True)
class Shape:
    """The first of the `metrics` is plotted, and set beside the paper's value."""

    experiment: str
    title: str
    axis: str
    case: Callable[[Any], str]  # a run's place on the axis
    metrics: tuple[str, ...]
    note: str
    numeric: bool = False
    model: str | None = None  # that goes without saying
    takes_other_runs: bool = False  # whether a run outside the experiment counts, if it has the paper's setting

    def select(self, runs: pd.DataFrame) -> pd.DataFrame:
        chosen = runs["experiment"] == self.experiment
        if self.takes_other_runs:
            capped = self.experiment == "small_gpu"
            chosen |= pd.Series([_is_plain_shape(run, capped) for run in runs.itertuples()], index=runs.index)
        if self.metrics == ("host_gb",):
            chosen &= runs["kind"] != "folded"  # the one figure that folding makes unreal
        return runs[chosen & (runs["system"] != UNTUNED)]


def paper_values(experiment: str) -> pd.DataFrame:
    """The paper's figures, with the columns that tables read from our own runs."""
    with files("megatrain.bench.report").joinpath("paper.csv").open() as file:
        values = pd.read_csv(file, dtype={"case": str})
    return values[values["experiment"] == experiment]


def of_model(runs: pd.DataFrame, model: str, allowed: frozenset[str] = frozenset()) -> pd.DataFrame:
    """The runs of one of the paper's shapes. Those with all its layers and parameters are marked `whole`."""
    is_plain = runs["settings"].map(lambda keys: not keys.keys() & (_OTHER_WORKLOADS - allowed)).astype(bool)
    runs = runs[is_plain & (runs["model"] == model)]
    depths = runs["settings"].map(lambda keys: keys.get("model.shape.num_hidden_layers"))
    return runs.assign(whole=(runs["layers"] == depths) & ~(runs["parameters"] < PARAMETERS[model]))


def projected_host_gb() -> dict[tuple[str, str], float]:
    """For each model and system."""
    return {(case, system): gb for case, count in PARAMETERS.items() for system, gb in host_gb(count).items()}


def _is_plain_shape(run: Any, capped: bool) -> bool:
    settings = run.settings
    changed = settings.keys() & {*_OTHER_WORKLOADS, "memory.host_gb"}
    if changed or ("memory.gpu_gb" in settings) != capped:
        return False
    full_depth = run.layers == settings.get("model.shape.num_hidden_layers")
    return run.experiment in ("", "throughput") and run.model in PARAMETERS and full_depth and run.seq_len == 1024


def _switched(run: Any) -> str:
    names = [name for (key, value), name in _SWITCHES.items() if run.options.get(key) == value]
    if run.options.get("checkpoint_interval") not in (None, 1):
        names.append("other checkpoint interval")
    return ", ".join(names) or "everything on"


SHAPES = (
    Shape(
        "throughput",
        "Throughput by model size (Figures 1 and 7)",
        "Model",
        lambda run: run.model,
        ("tflops_paper", "tokens_per_second"),
        "The paper counts 6 FLOPs a token for every parameter.",
        takes_other_runs=True,
    ),
    Shape(
        "host_memory",
        "Host memory by model size (Figure 4)",
        "Model",
        lambda run: run.model,
        ("host_gb",),
        "Peak host memory in GB. Projections multiply the bytes measured for a parameter. The paper's values for this "
        "figure were not recovered.",
        takes_other_runs=True,
    ),
    Shape(
        "ablation",
        "Ablation (Table 4)",
        "Variant",
        _switched,
        ("tflops_paper", "gpu_gb"),
        "On 14B. With everything on, the paper keeps every fourth layer's input and this engine every layer's. Without "
        "gradient buffers, the paper has no pool of pinned slabs, and this engine has one gradient slot.",
        model="14b",
    ),
    Shape(
        "depth",
        "Depth at the 7B width (Table 5, Figure 5)",
        "Layers",
        lambda run: f"{run.layers:g}",
        ("tflops_paper",),
        "The paper's hardware for this figure is inferred.",
        model="7b",
        numeric=True,
    ),
    Shape(
        "width",
        "Width at 28 layers (Figure 6)",
        "Width",
        lambda run: f"{run.width:g}",
        ("tflops_paper",),
        "The paper's widths are unknown, and ours scale the 3B shape, so compare trends and not cells.",
        model="3b",
        numeric=True,
    ),
    Shape(
        "long_context",
        "Long context (Table 7)",
        "Context",
        lambda run: f"{run.seq_len:.0f}",
        ("step_seconds", "tokens_per_second", "gpu_gb"),
        "On 7B. The paper's 128K step implies far more TFLOPS than its other rows.",
        model="7b",
        numeric=True,
    ),
    Shape(
        "small_gpu",
        "Small GPUs (Table 9)",
        "Model",
        lambda run: run.model,
        ("tflops_paper", "tokens_per_second"),
        "The paper used an RTX A6000 and an RTX 3090. Ours cap the memory of a card, which keeps its speed.",
        takes_other_runs=True,
    ),
)
