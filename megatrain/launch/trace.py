"""Writes a record's timeline in the JSON trace format that Perfetto opens."""

import json
from pathlib import Path
from typing import Any

from megatrain.hardware.lanes import LANES

FOLDER = "timelines"  # under `results_dir`


def write_trace(timeline: list[dict[str, Any]], path: Path) -> None:
    """Each lane is a process. Spans on one of its threads may not overlap, so it takes as many threads as it needs."""
    events: list[dict[str, Any]] = []
    for process, lane in enumerate(LANES, start=1):
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": lane}})
        free_at: list[int] = []
        for span in sorted((span for span in timeline if span["lane"] == lane), key=lambda span: span["start"]):
            start, end = round(1e6 * span["start"]), round(1e6 * span["end"])
            thread = next((thread for thread, time in enumerate(free_at) if time <= start), len(free_at))
            free_at[thread : thread + 1] = [end]
            place = {"pid": process, "tid": 1000 * process + thread, "ts": start, "dur": end - start}
            events.append({"ph": "X", "name": span["name"], **place, "args": {"step": span["step"]}})
    path.write_text(json.dumps({"traceEvents": events}), encoding="utf-8")
