"""The projected rates on several GPUs."""

from dataclasses import replace

from hydra import compose, initialize_config_module

from megatrain.cli.main import register_schema
from megatrain.config.parsing import parse_config
from megatrain.hardware.machine import Resources
from megatrain.optim.formats import layout_for
from megatrain.planning.planner import Planner
from megatrain.planning.timing import Rates, step_time
from megatrain.training.opening import open_decoder, open_model
from publishing.tables import Rows

_ROWS_A_GPU = 96
_H100_BYTES = 84 * 10**9
_CASES = (("7b", 200), ("7b", 20), ("32b", 200), ("72b", 200))  # with the GB a second between GPUs


def projected_scaling() -> Rows:
    register_schema()
    for model, peer_gb in _CASES:
        with initialize_config_module("megatrain.conf", version_base="1.3"):
            config = parse_config(compose("config", [f"model={model}", "train.dtype=bf16"]))
        size = open_decoder(open_model(config)[0], config.settings()).size()
        row = {"Model": model.upper(), "GB a second between GPUs": str(peer_gb)}
        for ranks in (1, 2, 4, 8):
            settings = replace(config.settings(), batch_size=_ROWS_A_GPU * ranks, ranks=ranks if ranks > 1 else None)
            search = Planner(size, Resources(2 * 10**12, _H100_BYTES, ranks=ranks), layout_for).search(settings)
            plan = search.best()
            assert plan is not None
            seconds = step_time(search.work, plan.policy, Rates(peer_bytes=peer_gb * 1e9)).step
            row[f"{ranks} GPU{'s' if ranks > 1 else ''}"] = (
                f"{round(settings.batch_size * settings.seq_len / seconds, -1):,.0f}"
            )
        yield row
