"""`task=rows`: the rows as they would be trained, without any weights."""

import json
import sys
from pathlib import Path
from typing import Any

from megatrain.batch import Image
from megatrain.config.schema import DEFAULT_ROWS_FILE, Config
from megatrain.data.decoding import Load
from megatrain.data.locations import identity
from megatrain.data.splits import Splits
from megatrain.errors import InputError, telling_notices
from megatrain.saving.folders import writable
from megatrain.training.batches import open_splits, read_rows
from megatrain.training.opening import open_model

_SHOWN = 3


def write_rows(config: Config) -> None:
    if config.has_random_tokens:
        raise InputError(f"model={config.model.name} trains on random tokens. Give data.path to see its rows.")
    model, encoder = open_model(config)
    splits = open_splits(config, model, encoder, print_told)
    path = rows_file(config, DEFAULT_ROWS_FILE, splits)
    with telling_notices(lambda notice: print_told(warning=notice)):
        rows, _ = read_rows(config, splits, print_told)
    assert rows is not None
    try:
        with path.open("w") as file:
            batches = (rows.take([index]) for index in range(len(rows)))
            for index, (batch, row) in enumerate((each, row) for each in batches for row in range(each.size)):
                input_ids, labels = batch.input_ids[row].tolist(), batch.labels[row].tolist()
                images = batch.images[row] if batch.images else []
                described = {"images": [*map(_described, images)]} if images else {}
                print(json.dumps({"input_ids": input_ids, "labels": labels, **described}), file=file)
                if index < _SHOWN + _SHOWN % rows.summary.sides:
                    shown = encoder.show(input_ids, labels, rows.summary.findings.used_tokenizer, images)
                    print(f"Row {index + 1}, with its [[targets]]: {shown}")
    except OSError as error:
        raise InputError(f"Cannot write to rows_path={path}: {error.strerror}.") from error
    print(f"Wrote {len(rows) * rows.summary.sides:,} rows: {path}")


def _described(image: Image) -> dict[str, Any]:
    assert isinstance(image.load, Load)
    picture = image.load.picture
    place = {"start": image.start, "stop": image.stop, "tokens": image.stop - image.start}
    return {"path": picture.path, "width": picture.width, "height": picture.height, **place}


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
