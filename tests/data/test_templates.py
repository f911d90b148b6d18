"""Made-up conversations under every chat template that TRL ships."""

import itertools
import json
import random
import re

import pytest

from megatrain import InputError
from megatrain.data.findings import Findings
from tests.data.loading import encoder_for, real_templates

TEMPLATES = real_templates()
FEATURES = ("system", "tools", "calls", "several calls", "text beside a call", "reasoning", "inline reasoning")
CONVERSATIONS = 12

# What the templates of these families have no way to write, from reading them. They must take everything else.
NO_TOOLS = {"tools", "calls", "reasoning"}
CANNOT = {
    r"gptoss.*": {"several calls", "text and reasoning beside a call"},
    r"qwen3_(coder|vl).*|qwen3_instruct_2507(_training)?": {"reasoning"},
    r"qwen3.*|glm4moe.*|nemotron.*": set(),
    r"llama3(_1_v2)?(_training)?": NO_TOOLS,
    r"llama3_[12].*": {"several calls", "text beside a call", "reasoning", "inline reasoning beside a call"},
    r"gemma(_training)?": NO_TOOLS | {"system"},
    r"gemma3.*": NO_TOOLS,
    r"gemma4_v[26]": {"reasoning"},
    r"gemma4.*": set(),
}


class Conversation:
    """Each piece is a word of its own. `context` has those that must not be learned, and `replies` the others."""

    def __init__(self, seed):
        self._random = choose = random.Random(seed)
        self._numbers = itertools.count(100)
        self._wanted = {feature for feature in FEATURES if seed and choose.random() < 0.45}
        self.features, self.context, self.replies, self.messages = set(), [], [], []
        self.row = {"messages": self.messages}
        if self._has("system", 1):
            self.messages.append({"role": "system", "content": self._word(self.context)})
        if self._has("tools", 1):
            schema = {"type": "object", "properties": {"place": {"type": "string", "description": "Where."}}}
            function = {"name": self._word(self.context), "description": "Looks it up.", "parameters": schema}
            self.row["tools"] = [{"type": "function", "function": function}]
        for _ in range(choose.randint(1, 3)):
            self.messages.append({"role": "user", "content": f'{self._word(self.context)}, "é"\n?'})
            for _ in range(2):
                if self._has("calls"):
                    self._reply(calls=1 + self._has("several calls"))
            self._reply(calls=0)

    def _has(self, feature, chance=0.6):
        if found := feature in self._wanted and self._random.random() < chance:
            self.features.add(feature)
        return found

    def _word(self, words):
        words.append(f"w{next(self._numbers)}w")
        return words[-1]

    def _reply(self, calls):
        words = []
        self.replies.append(words)
        has_text = not calls or self._has("text beside a call")
        message = {"role": "assistant", "content": self._word(words) if has_text else None}
        if self._has("reasoning"):
            message[self._random.choice(["reasoning_content", "thinking", "reasoning"])] = self._word(words)
        elif self._has("inline reasoning"):
            message["content"] = f"<think>\n{self._word(words)}\n</think>\n\n{message['content'] or ''}"
            self.features |= {"inline reasoning beside a call"} if calls else set()
        if calls and len(words) == 2:
            self.features.add("text and reasoning beside a call")
        self.messages.append(message)
        for _ in range(calls):
            name, arguments = self._word(words), {"place": self._word(words)}
            function = {"name": name, "arguments": self._random.choice([arguments, json.dumps(arguments)])}
            message.setdefault("tool_calls", []).append({"type": "function", "function": function})
            self.messages.append({"role": "tool", "content": self._word(self.context)})


def check_rule(conversation, rows, tokenizer):
    special = set(tokenizer.added_tokens_decoder)
    runs = []
    for row in rows:
        pairs = zip(row.input_ids.tolist(), row.labels.tolist(), strict=True)
        for is_target, run in itertools.groupby(pairs, lambda pair: pair[1] != -100):
            runs += [[token for token, _ in run]] if is_target else []
    targets = [tokenizer.decode(run) for run in runs]
    assert [set(re.findall(r"w\d+w", text)) for text in targets] == [set(words) for words in conversation.replies]
    assert all(run[-1] in special for run in runs)
    assert not any('\\"' in text for text in targets)  # arguments written as a string within a string
    everything = "".join(tokenizer.decode(row.input_ids.tolist()) for row in rows)
    assert all(word in everything for word in conversation.context)


@pytest.mark.mostly_slow(7)
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_conversation_follows_the_rule_or_is_refused_with_the_cause(name):
    encoder = encoder_for(TEMPLATES[name].read_text())
    cannot = next((features for pattern, features in CANNOT.items() if re.fullmatch(pattern, name)), None)
    for seed in range(CONVERSATIONS if cannot is None else 4 * CONVERSATIONS):
        conversation = Conversation(seed)
        try:
            rows = encoder.encode(conversation.row, 100_000, Findings())
        except InputError as error:
            assert re.match(r"the chat template \w+ .* data\.template\.$", str(error))
            assert conversation.features, "no template refuses plain turns"
            assert cannot is None or conversation.features & cannot, (seed, error)
        else:
            check_rule(conversation, rows, encoder.tokenizer)


def test_the_conversations_have_every_feature_and_the_families_their_templates():
    assert set(FEATURES) <= set.union(*(Conversation(seed).features for seed in range(CONVERSATIONS)))
    assert all(any(re.fullmatch(pattern, name) for name in TEMPLATES) for pattern in CANNOT)
