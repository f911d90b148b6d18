"""Mixtures of experts: the routers' balancing loss, as transformers computes it for a whole batch at once.

With E experts, and over all layers' real tokens, it is E times the sum over experts of the share of tokens sent to one
and its mean probability. Only the probabilities have a gradient, but that needs the whole batch's shares.
"""

import inspect
import math
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from megatrain.errors import InputError, first_line
from megatrain.hardware.ranks import ALONE, Ranks
from megatrain.model.experts import computing_experts
from megatrain.model.hybrid import noting_calls, short_chunks
from megatrain.model.imitation import Imitation, imitate_experts
from megatrain.model.skeleton import build_skeleton, refuse, text_model
from megatrain.model.units import list_entries

_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")
_REMEDY = "model.router_loss=0 trains without it"
_OTHER_KIND = f"its balancing loss is of a kind of its own. {_REMEDY}"


def has_loss(model: PreTrainedModel) -> bool:
    """Whether transformers computes a balancing loss for this model. Many routers are balanced by a bias instead."""
    code = inspect.unwrap(type(model).forward).__code__
    return any("load_balancing" in name or "aux_loss_coef" in name for name in code.co_names)


def loss_coefficient(model: PreTrainedModel) -> float:
    """transformers adds the loss only if the config asks for the routers' logits."""
    config = model.config.get_text_config()
    if not (getattr(config, "output_router_logits", False) and has_loss(model)):
        return 0.0
    # A model that copies the coefficient from its config uses the copy.
    found = (getattr(owner, name, None) for owner in (model, config) for name in _COEFFICIENTS)
    coefficient = next((value for value in found if value is not None), None)
    if coefficient is None:
        refuse(model.config, _OTHER_KIND)
    return coefficient


def set_coefficient(config: PreTrainedConfig, coefficient: float) -> None:
    """Set the loss's coefficient, under the name that this family reads. Zero turns it off in any model."""
    text = config.get_text_config()
    if not coefficient:
        if hasattr(text, "output_router_logits"):
            text.output_router_logits = False
        return
    text.output_router_logits = True
    for part in (text, *(getattr(text, name) for name in text.sub_configs)):
        for name in _COEFFICIENTS:
            if hasattr(part, name):
                setattr(part, name, coefficient)
    if loss_coefficient(build_skeleton(config, torch.float32)) != coefficient:
        raise InputError(
            "model.router_loss is for mixtures of experts with a balancing loss, and transformers has none for "
            f"{config.model_type!r}."
        )


def check_loss(config: PreTrainedConfig, experts: int, chosen: int) -> None:
    """Refuse a model whose own balancing loss differs from the one computed here, on random logits of its routers."""
    model = build_skeleton(config, torch.float32)  # a second one, since transformers leaves its hooks on it
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            ours, theirs = _both_losses(model, experts, chosen)
    except Exception as error:  # arbitrary model code ran
        refuse(config, f"its balancing loss cannot be checked ({first_line(error)[:200]}). {_REMEDY}")
    if not (ours and math.isclose(ours, theirs, rel_tol=1e-5)):
        refuse(config, _OTHER_KIND)


def _both_losses(model: PreTrainedModel, experts: int, chosen: int) -> tuple[float, float]:
    real = torch.tensor([[1, 1, 1], [1, 1, 0]])
    ours = RouterLoss(model, experts, chosen, real.device)
    ours.reset(counting=True)
    logits: list[Tensor] = []

    def scramble(place: int, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        is_tuple = isinstance(output, tuple)
        logits.append(2 * torch.randn_like(output[place] if is_tuple else output) + torch.linspace(0, 3, experts))
        return (*output[:place], logits[-1], *output[place + 1 :]) if is_tuple else logits[-1]

    for module, place in _routers(model):
        module.register_forward_hook(partial(scramble, place))
    imitation = Imitation(torch.float32)
    imitation.fill(list_entries(model))
    model.loss_function = lambda *_, **__: torch.zeros(())  # which leaves the balancing loss alone
    with short_chunks(model), computing_experts(model, imitate_experts), noting_calls(), imitation:
        output = model(input_ids=real, attention_mask=real, labels=real, use_cache=False, output_router_logits=True)
    ours.recorded[:] = [each.flatten(0, -2) for each in logits]
    ours.take(real.flatten())
    return ours.value(), output.loss.item()


def _routers(model: PreTrainedModel) -> list[tuple[nn.Module, int]]:
    """The modules whose outputs transformers collects for the loss, each with the logits' place in its output."""
    text = text_model(model)
    recorders: Any = text.can_record_outputs.get("router_logits")
    found = []
    for recorder in recorders if isinstance(recorders, list) else [recorders]:
        if getattr(recorder, "target_class", None):
            within = f".{recorder.layer_name.strip('.')}." if recorder.layer_name else ""
            modules = (module for name, module in text.named_modules() if within in f".{name}.")
            found += [(module, recorder.index) for module in modules if isinstance(module, recorder.target_class)]
    return found


class RouterLoss:
    """Makes the model's routers leave their logits here. After each call of a layer, `take` must fetch them."""

    def __init__(
        self, model: PreTrainedModel, experts: int, chosen: int, device: torch.device, ranks: Ranks = ALONE
    ) -> None:
        self._ranks = ranks
        self._factor = loss_coefficient(model) * experts
        self._chosen = chosen
        self.recorded: list[Tensor] = []
        self._sums = torch.zeros((3, experts), dtype=torch.float64, device=device)
        self._choices, self._probabilities, self._tokens = self._sums
        self.counting = False
        for module, place in _routers(model):
            module.__class__ = _recording(type(module), place)  # type: ignore[arg-type]
            vars(module)["recorded"] = self.recorded

    def reset(self, counting: bool) -> None:
        self._sums.zero_()
        self.discard()
        self.counting = counting

    def end_counting(self) -> None:
        if self.counting:
            self._ranks.add_up(self._sums)
        self.counting = False

    def take(self, real: Tensor) -> list[Tensor]:
        """Each expert's summed probability in the layer that has just run; nothing for a dense layer.

        `real` is 1 for each token and 0 for padding.
        """
        sums = []
        while self.recorded:
            probabilities = self.recorded.pop().float().softmax(dim=-1)
            sums.append((probabilities * real[:, None]).sum(dim=0))
            if self.counting:
                chosen = probabilities.topk(self._chosen).indices
                self._choices += (torch.zeros_like(probabilities).scatter_(1, chosen, 1) * real[:, None]).sum(dim=0)
                self._probabilities += sums[-1].detach()
                self._tokens += real.sum()
        return sums

    def discard(self) -> None:
        self.recorded.clear()

    def gradient(self) -> Tensor:
        """The loss's gradient for each result of `take`. It is valid once the whole batch has been counted."""
        return (self._factor * self._choices / self._tokens.clamp(min=1).square()).float()

    def value(self) -> float:
        return (self.gradient() * self._probabilities).sum().item()


@cache
def _recording(router: type[nn.Module], place: int) -> type[nn.Module]:
    """One class for all layers, so that they share a compiled graph. With hooks, each would get its own."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = router.forward(self, *args, **kwargs)
        self.recorded.append((output[place] if isinstance(output, tuple) else output).flatten(0, -2))
        return output

    return type(router.__name__, (router,), {"forward": forward})
