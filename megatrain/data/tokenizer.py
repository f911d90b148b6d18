"""Loads the tokenizer and its chat template, and tells one tokenizer from another."""

import hashlib
import json
import string
from datetime import date

from transformers import AutoTokenizer, PreTrainedTokenizerBase, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils.chat_template_utils import _compile_jinja_template

from megatrain.data.locations import template_file
from megatrain.errors import InputError, first_line
from megatrain.model.hub import described, name_and_revision


def load_tokenizer(name: str | None, template: str | None = None) -> PreTrainedTokenizerBase:
    """A folder's or hub repository's, with `template` in place of its own. Without a name, every byte is a token."""
    if name is None:
        # Of Qwen2's class, because transformers loads no other for a model of that type, such as an exported shape.
        vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
        tokenizer = Qwen2Tokenizer(vocab={**vocabulary, "<|endoftext|>": 256}, merges=[])
    else:
        try:
            repository, revision = name_and_revision(name)
            tokenizer = AutoTokenizer.from_pretrained(repository, revision=revision, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exceptions
            raise InputError(f"Cannot load the tokenizer {described(name)}: {first_line(error)}") from error
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # what transformers builds from a config alone
            raise InputError(f"{name} has no tokenizer. Set data.tokenizer, or give rows of input_ids.")
    if template is not None:
        tokenizer.chat_template = template
    return tokenizer


def read_template(path: str) -> str:
    try:
        template = template_file(path).read_text(encoding="utf-8-sig")
        _compile_jinja_template(template)
    except Exception as error:  # of the file, its encoding or Jinja's syntax
        line = f", line {error.lineno}" if hasattr(error, "lineno") else ""
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read data.template={path}{line}: {cause.rstrip('.')}.") from error
    if "messages" not in template:
        raise InputError(f"data.template={path} is no chat template: it never reads `messages`.")
    return template


def with_date(template: str, today: date) -> str:
    """The template with a `strftime_now` of its own, which writes `today`. transformers passes it no functions."""
    if "strftime_now" not in template:
        return template
    directives = [flag + letter for flag in ("", "-") for letter in string.ascii_letters]
    written = json.dumps({directive: today.strftime(f"%{directive}") for directive in directives}, ensure_ascii=False)
    return (
        "{% macro strftime_now(format) %}{% for stretch in format.split('%%') %}{{ '' if loop.first else '%' }}"
        "{% for part in stretch.split('%') %}{% set length = 2 if part[:1] == '-' else 1 %}"
        "{{ part if loop.first else " + written + ".get(part[:length], '%' ~ part[:length]) ~ part[length:] }}"
        "{% endfor %}{% endfor %}{% endmacro %}\n" + template
    )


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    settings = {key: value for key, value in tokenizer.init_kwargs.items() if isinstance(value, bool)}
    facts = [type(tokenizer).__name__, rules, settings, tokenizer.special_tokens_map, tokenizer.chat_template]
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=repr).encode()).hexdigest()
