"""An option is declared once."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from megatrain import InputError, Settings
from megatrain.config.schema import SETTING_KEYS
from megatrain.launch.requests import request_id
from tests.command import ROOT, composed

GROUP = "class SystemOptions:\n"
DECLARATION = '    lookahead: int = option(3, "units fetched early", range=(1, 9))\n'
USE = """
import json, sys
from hydra import compose, initialize_config_module
from megatrain import InputError, Settings
from megatrain.cli.key_help import describe_keys
from megatrain.cli.main import register_schema
from megatrain.config.parsing import parse_config
from megatrain.launch.requests import request_id

def composed(*overrides):
    with initialize_config_module("megatrain.conf", version_base="1.3"):
        return parse_config(compose("config", list(overrides)))

def refusal(make):
    try:
        make()
    except InputError as error:
        return str(error)

register_schema()
plain, changed = composed(), composed("system.lookahead=5")
print(json.dumps({
    "settings": [plain.settings().lookahead, changed.settings().lookahead],
    "ids": [request_id(plain), request_id(changed)],
    "key": refusal(lambda: composed("system.lookahead=10")),
    "field": refusal(lambda: Settings(batch_size=1, seq_len=2, lookahead="many")),
    "help": describe_keys(),
    "has_torch": "torch" in sys.modules,
}))
"""


def test_one_declaration_gives_the_key_the_setting_the_checks_the_help_and_the_request_id(tmp_path):
    shutil.copytree(ROOT / "megatrain", tmp_path / "megatrain", ignore=shutil.ignore_patterns("__pycache__"))
    settings = tmp_path / "megatrain/settings.py"
    settings.write_text(settings.read_text().replace(GROUP, GROUP + DECLARATION))
    found = json.loads(subprocess.check_output([sys.executable, "-c", USE], cwd=tmp_path))
    assert found["settings"] == [3, 5]
    assert found["key"] == "system.lookahead must be between 1 and 9, not 10."
    assert found["field"] == "lookahead must be a whole number, not 'many'."
    assert "system.lookahead=3 units fetched early" in " ".join(found["help"].split())
    assert request_id(composed()) == found["ids"][0] != found["ids"][1]
    assert not found["has_torch"]


def test_the_engines_keys_are_settings_without_their_group():
    settings = composed("optim.name=adafactor").settings()
    assert all(hasattr(settings, key.rpartition(".")[2]) for key in SETTING_KEYS.values())
    assert settings.name == settings.optimizer == "adafactor"
    assert Settings(batch_size=1, seq_len=2, name="adafactor").optimizer == "adafactor"
    assert replace(settings, name="adamw") == replace(settings, optimizer="adamw") != settings
    with pytest.raises(InputError, match="one of adamw, adafactor"):
        replace(settings, name="sgd")
