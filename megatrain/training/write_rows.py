"""`task=rows`: the rows as they would be trained, without any weights."""

import json
import sys
from pathlib import Path

from megatrain.config.schema import DEFAULT_ROWS_FILE, Config
from megatrain.data.locations import identity
from megatrain.data.splits import Splits
from megatrain.errors import InputError
from megatrain.saving.folders import writable
from megatrain.training.batches import open_splits
from megatrain.training.opening import open_model

_SHOWN = 3


def write_rows(config: Config) -> None:
    if config.has_random_tokens:
        raise InputError(f"model={config.model.name} trains on random tokens. Give data.path to see its rows.")
    model, encoder = open_model(config)
    splits = open_splits(config, model, encoder, print_told)
    path = rows_file(config, DEFAULT_ROWS_FILE, splits)
    if config.data.eval_path or config.data.holdout:
        splits.evaluation()
    rows = splits.training()
    try:
        with path.open("w") as file:
            batches = (rows.take([index]) for index in range(len(rows)))
            for index, row in enumerate(
                row for batch in batches for row in zip(batch.input_ids, batch.labels, strict=True)
            ):
                input_ids, labels = (tokens.tolist() for tokens in row)
                print(json.dumps({"input_ids": input_ids, "labels": labels}), file=file)
                if index < _SHOWN + _SHOWN % rows.summary.sides:
                    shown = encoder.show(input_ids, labels, rows.summary.findings.used_tokenizer)
                    print(f"Row {index + 1}, with its [[targets]]: {shown}")
    except OSError as error:
        raise InputError(f"Cannot write to rows_path={path}: {error.strerror}.") from error
    print(f"Wrote {len(rows) * rows.summary.sides:,} rows: {path}")


def rows_file(config: Config, usual_name: str, splits: Splits) -> Path:
    """`rows_path`, or else that name under `results_dir`."""
    path = Path(config.rows_path or Path(config.results_dir) / usual_name).expanduser()
    if identity(path) in map(identity, splits.parts):
        raise InputError(f"The rows would overwrite {path}, which is the data. Choose another rows_path.")
    if path.is_dir():
        raise InputError(f"Cannot write to rows_path={path}: it is a folder.")
    writable(path.parent, f"rows_path={path}")
    return path


def print_told(**lines: str) -> None:
    for kind, line in lines.items():
        print(f"warning: {line}" if kind == "warning" else line, file=sys.stderr if kind == "warning" else sys.stdout)
