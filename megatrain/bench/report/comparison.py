"""Every system side by side, for each machine and workload."""

from collections.abc import Iterator

import pandas as pd

from megatrain.bench.report.cells import EMPTY, GROUP, Table, labelled, metric_cells, ratio, speed_ups, system_order
from megatrain.bench.report.pooling import pooled

_METRICS = ("tokens_per_second", "step_seconds", "tflops", "host_gb", "gpu_gb", "micro_batch")
_NOTE = (
    "All values are measured. A folded run's layers share their host state, so its host memory is not the model's. "
    "Step seconds are the mean of the timed steps. A speed-up says how "
    "many times as fast as this row the engine was, with fp32 masters and that placement, on the same machine and with "
    "equal settings. TFLOPS give no credit for recomputing."
)


def groups(runs: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """The runs that may be compared with each other. Runs that stand alone come last."""
    runs = labelled(pooled(runs))
    runs = runs.assign(host=speed_ups(runs, "host"), auto=speed_ups(runs, "auto"))
    ordered = runs.sort_values(["source", "model", "layers", "width", "seq_len", "batch"])
    for group in sorted((group for _, group in ordered.groupby(GROUP, sort=False)), key=lambda group: len(group) == 1):
        yield group.sort_values("system", key=lambda systems: systems.map(system_order))


def comparison_table(runs: pd.DataFrame) -> Table:
    cells = pd.DataFrame(
        {
            "Machine": run.source,
            "Workload": run.setting,
            "System": run.system,
            **metric_cells(run, _METRICS),
            "Speed-up, host": ratio(run.host),
            "Speed-up, auto": ratio(run.auto),
        }
        for group in groups(runs)
        for run in group.itertuples()
    )
    return Table("comparison", "Systems compared", _NOTE, cells.loc[:, (cells != EMPTY).any()], label_columns=3)


def problems_table(runs: pd.DataFrame) -> Table:
    cells = pd.DataFrame(
        {"Machine": run.source, "Workload": run.setting, "System": run.system, "Status": run.status, "Cause": run.error}
        for group in groups(runs)
        for run in group.itertuples()
        if run.status != "ok"
    )
    return Table("unfinished", "Runs that did not finish", "Each with the cause that its record gives.", cells, 5)
