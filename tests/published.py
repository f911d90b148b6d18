"""The committed records, for tests that hold the docs and the plan to them."""

import json

from tests.command import ROOT

PUBLISHED = ROOT / "results/published"
HOSTS = {"307200 KB": "faster", "107520 KB": "slower"}  # the two kinds, told apart by their cache


def host_of(record):
    return HOSTS[record["environment"]["cpu_cache"]]


def records_in(folder):
    """By the six characters that end each file's name."""
    return {file.stem[-6:]: json.loads(file.read_text()) for file in sorted(PUBLISHED.glob(f"{folder}/*.json"))}


def steady_seconds(record):
    """In a steady step, the update runs beside a forward pass. The last step also waited for one that could not."""
    return record["step_seconds"][-1] - record["last_update_seconds"]
