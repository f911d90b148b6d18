"""What each family of models can do, beyond being streamed a layer at a time.

Any decoder that passes the probe trains. An ability is a shortcut that nothing in a model promises to be safe, so a
family has it only if the tests show that it gives plain transformers' result.
"""

from dataclasses import dataclass, replace
from typing import Literal

from transformers import PreTrainedConfig


@dataclass(frozen=True)
class Abilities:
    # Its layers honour positions and mix tokens only in attention, so ours can replace it, and a row can be cut up.
    replaceable_attention: bool = False
    # Its layers honour positions, and whatever mixes tokens in them can be told where each row of a line starts.
    packing: bool = False
    # The recurrence in its layers, if they have one and can be packed.
    scan: Literal["delta_rule", "mamba"] | None = None
    # An untied embedding is read only at the batch's tokens, so the update of its other rows need not be waited for.
    sparse_embedding: bool = False
    # The head uses its matrix once, so that gradient can be multiplied straight into its fp32 sum.
    direct_head: bool = False
    # The plan's formula for activations holds for its layers, so none has to be measured.
    known_memory: bool = False
    # Its layers have two norms and one MLP, so the plan knows what selective checkpointing saves.
    plain_layers: bool = False

    @property
    def packs_on_kernels(self) -> bool:
        """Whether a packed line can go through GPU kernels whole. Mamba's scan takes it a row at a time."""
        return self.packing and self.scan != "mamba"


_STREAMED = Abilities(sparse_embedding=True, direct_head=True)
_PACKED = replace(_STREAMED, packing=True)
_ATTENDING = replace(_PACKED, replaceable_attention=True)
_MIXTURE = replace(_ATTENDING, known_memory=True)
_DENSE = replace(_MIXTURE, plain_layers=True)

_NAMES = {
    _DENSE: """apertus arcee cohere cohere2 ernie4_5 exaone4 gemma gemma2 gemma3_text glm glm4 gpt2 gpt_bigcode gpt_neox
        granite granite_swa helium hunyuan_v1_dense llama ministral ministral3 mistral olmo olmo2 olmo3 opt phi phi3
        qwen2 qwen3 seed_oss smollm3 starcoder2""",
    _MIXTURE: "gpt_oss mixtral olmoe qwen2_moe qwen3_moe",
    _ATTENDING: """deepseek_v2 deepseek_v3 gemma4_text gemma4_unified_text glm4_moe glm4_moe_lite qwen3_vl_text
        qwen3_vl_moe_text""",
    replace(_ATTENDING, sparse_embedding=False): "qwen2_vl_text qwen2_5_vl_text",
    _PACKED: "lfm2 lfm2_moe",
    replace(_PACKED, scan="delta_rule"): "qwen3_5_text qwen3_5_moe_text qwen3_next",
    replace(_PACKED, scan="mamba"): "granitemoehybrid nemotron_h",
    _STREAMED: "llama4_text",
}
FAMILIES = {name: abilities for abilities, names in _NAMES.items() for name in names.split()}


def abilities_of(config: PreTrainedConfig) -> Abilities:
    return FAMILIES.get(config.get_text_config().model_type, Abilities())


def families_with(ability: str) -> list[str]:
    return sorted(name for name, abilities in FAMILIES.items() if getattr(abilities, ability))
