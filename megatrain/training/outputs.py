"""Where a run saves, and whether the disks have room for it."""

import json
import re
import secrets
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from megatrain.errors import InputError, notify
from megatrain.hardware.ranks import Ranks
from megatrain.model.decoder import Decoder
from megatrain.optim.formats import layout_for
from megatrain.saving.checkpoints import DEFAULT_KEEP, Checkpoints
from megatrain.saving.export import Exporter, check_export_folder, saves_frozen, weights_bytes
from megatrain.saving.folders import Claims, lack_of_disk, require_disk, writable
from megatrain.saving.listing import LISTING
from megatrain.settings import Settings
from megatrain.training.job import Job
from megatrain.training.resuming import check_resumed

RUNS = "runs"  # under `results_dir`

_MODEL, _CHECKPOINTS, _SAMPLES = "model", "checkpoints", "samples.jsonl"  # in a run's own folder
_UNFINISHED = ".unfinished"  # marks a run's own folder, so that a resumed run saves its model there too


def checkpoint_bytes(decoder: Decoder, settings: Settings, source: str | None) -> int:
    assert settings.dtype is not None
    trained, frozen = decoder.trained_parameters, decoder.parameters - decoder.trained_parameters
    frozen = frozen if saves_frozen(decoder, source) else 0
    return int(layout_for(settings, settings.dtype).checkpoint_bytes * trained + decoder.dtype.itemsize * frozen)


class Outputs:
    """`open` checks the folders and the checkpoint, and `close` must follow it."""

    exporter: Exporter  # only the first rank has one

    def __init__(self, job: Job, ranks: Ranks) -> None:
        self._job, self._config, self._ranks = job, job.config, ranks
        self._claims = Claims(ranks)
        self._own_folder: Path | None = None
        self._model_bytes = 0
        self.model_dir: Path | None = None
        self.samples_path: Path | None = None  # once it holds any
        self.checkpoints: Checkpoints | None = None
        self.is_automatic = False  # whether the checkpoints are in the run's own folder, to be removed at the end

    def open(self, scratch: Path, keep_in: Path | None) -> None:
        """A run that saves no model puts it in `keep_in`, if that is given."""
        config = self._config
        given = Path(config.checkpoint.dir).expanduser() if config.checkpoint.dir else None
        if config.save and given and given.name == _CHECKPOINTS and (given.parent / _UNFINISHED).exists():
            self._own_folder = given.parent
        elif config.save and not (given and config.export_dir):
            self._own_folder = self._new_folder()
        own = self._own_folder
        if own and config.system.name == "megatrain":
            self.is_automatic = given in (None, own / _CHECKPOINTS)
            given = given or own / _CHECKPOINTS
        if model_dir := config.export_dir or (own / _MODEL if own else keep_in):
            self._open_export(str(model_dir), scratch)
        if given:
            self._open_checkpoints(given)
        self.require_room()
        if self.checkpoints and self._is_optional and (lack := self.lack_for_checkpoint()):
            notify(f"There is no room for a checkpoint, so a stop will save only the weights. {lack}")

    def require_room(self) -> None:
        """Refuse disks that lack room for the model, or for the checkpoints that the user asked for."""
        self._ranks.on_first(lambda: require_disk(self._needs(self._asked_copies())))

    def lack_for_checkpoint(self) -> str | None:
        """Why a checkpoint that nobody asked for would not fit beside the rest, or None if it would."""
        lack = lack_of_disk(self._needs(self._asked_copies() + 1)) if self._ranks.is_first else None
        return self._ranks.gather(lack)[0]

    def unfinished_model_dir(self, step: int) -> Path:
        """The folder for a stopped run's weights. They never replace an export."""
        assert self.model_dir
        self._own_folder = self._own_folder or self._new_folder()
        is_taken = self._ranks.gather((self.model_dir / LISTING).exists())[0]
        folder = self._own_folder / f"{_MODEL}-at-step-{step}" if is_taken else self.model_dir
        return self._claims.claim(folder, str(folder))

    def keep_samples(self, line: dict[str, Any]) -> None:
        """They are the user's text, so they go into the run's own folder and never near a record."""
        if self._job.rows is None:
            return
        self._own_folder = self._own_folder or self._new_folder()
        path = self._own_folder / _SAMPLES
        try:
            with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                print(json.dumps(line, ensure_ascii=False), file=file)
            self.samples_path = path
        except OSError as error:
            notify(f"Cannot keep samples in {path}: {error.strerror}.")

    def finish(self) -> None:
        """The model is saved, so the checkpoints that were only there to resume from can go."""
        if self.checkpoints and self.is_automatic:
            self.checkpoints.remove_unless_kept()

    def close(self) -> None:
        """Release the folders, and remove those of the run's own that are empty."""
        if (own := self._own_folder) and self._ranks.is_first:
            if not any(own.glob(f"{_CHECKPOINTS}/step-*")):
                (own / _UNFINISHED).unlink(missing_ok=True)
            for folder in (own / _MODEL, own / _CHECKPOINTS, own):
                with suppress(OSError):
                    folder.rmdir()
        self._claims.release()

    @property
    def _is_optional(self) -> bool:
        """Whether the run goes on without checkpoints that do not fit."""
        asked = self._config.checkpoint
        return self.is_automatic and not (asked.every or asked.keep or asked.keep_best)

    def _new_folder(self) -> Path:
        config = self._config
        model = re.sub(r"[^A-Za-z0-9.-]", "_", config.model.name)[:80]
        name = self._ranks.gather(f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{model}-{secrets.token_hex(3)}")[0]
        folder = Path(config.results_dir).expanduser() / RUNS / name
        self._ranks.on_first(lambda: (writable(folder, f"results_dir={config.results_dir}") / _UNFINISHED).touch())
        return folder

    def _open_export(self, name: str, scratch: Path) -> None:
        job, config = self._job, self._config
        check_export_folder(name, [config.model.path, config.model.adapter, config.data.tokenizer])
        self.model_dir = folder = self._claims.claim(name, f"export_dir={name}")

        def prepare() -> None:
            require_disk({folder: weights_bytes(job.decoder, config.export_adapter)})  # before any download
            self.exporter = Exporter(
                job.decoder, job.origin, scratch, job.tokenizer, config.export_mxfp4, config.export_adapter
            )
            self.exporter.check(folder)
            self._model_bytes = self.exporter.size_bytes

        self._ranks.on_first(prepare)

    def _open_checkpoints(self, path: Path) -> None:
        job, config, ranks = self._job, self._config, self._ranks
        folder = self._claims.claim(path, f"checkpoint.dir={config.checkpoint.dir or path}")
        if self._is_optional and not config.checkpoint.dir and not all(ranks.gather(folder.exists())):
            notify("The machines do not share results_dir, so a stop will save only the weights. Set checkpoint.dir.")
            return
        default_keep = 1 if self.is_automatic else DEFAULT_KEEP
        checkpoints = Checkpoints(folder, config.checkpoint.keep, job.identity(), job.origin, ranks, default_keep)
        assert config.train.steps is not None
        if checkpoints.warning:
            notify(checkpoints.warning)
        if checkpoints.step > config.train.steps:
            raise InputError(
                f"{path} is at step {checkpoints.step}, past train.steps={config.train.steps}. Give more train.steps "
                "or train.epochs to go on, or task=export for its model."
            )
        if checkpoints.latest:
            check_resumed(checkpoints.latest, config)
            checkpoints.latest.verify(ranks)
        best, rows = checkpoints.best, job.eval_rows
        if best and rows and config.checkpoint.keep_best and best.rows != rows.summary.fingerprint:
            notify(
                f"Step {best.step} was the best on other rows than data.eval_path or data.holdout now gives. "
                "It stays, and these rows get a best checkpoint of their own."
            )
        self.checkpoints = checkpoints

    def _needs(self, copies: int) -> dict[Path, int]:
        needs: Counter[Path] = Counter({self.model_dir: self._model_bytes} if self.model_dir else {})
        if self.checkpoints:
            needs[self.checkpoints.folder] += copies * checkpoint_bytes(
                self._job.decoder, self._job.settings, self._job.origin.weights
            )
        return needs

    def _asked_copies(self) -> int:
        """The most checkpoints that the folder will grow by. An old one goes only after the new one is whole."""
        config, checkpoints = self._config, self.checkpoints
        if not checkpoints or self._is_optional:
            return 0
        steps, keep_best = config.train.steps, config.checkpoint.keep_best
        assert steps is not None
        intervals = [config.checkpoint.every, config.train.eval_every] if keep_best else [config.checkpoint.every]
        saves = sum(-(-(steps - checkpoints.step) // (every or steps)) for every in intervals)
        return min(saves, max(1, checkpoints.keep + keep_best + 1 - len(checkpoints.replaceable())))
