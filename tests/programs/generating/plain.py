"""What plain transformers says of a reply."""

import numpy as np
import torch

from tests.reference import VOCABULARY


def uneven_prompts(lengths=(1, 5, 17, 3, 16), seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(3, VOCABULARY, size=length).tolist() for length in lengths]


@torch.no_grad()
def plain_logits(model, prompt, tokens):
    """Those that each of `tokens` was drawn from, from one pass without a cache."""
    row = torch.tensor([[*prompt, *tokens]], device=model.device)
    logits = model.eval()(input_ids=row, attention_mask=torch.ones_like(row), use_cache=False).logits
    model.train()
    return logits[0, len(prompt) - 1 : -1].float().cpu()


def assert_drawn_from(model, prompts, replies, temperature=0, tolerance=2e-5):
    samples = len(replies) // len(prompts)
    for row, reply in enumerate(replies):
        logits = plain_logits(model, prompts[row // samples], reply.tokens)
        if not temperature:
            assert reply.tokens == logits.argmax(dim=1).tolist()
        expected = (logits / (temperature or 1)).log_softmax(dim=1)[range(len(logits)), reply.tokens]
        torch.testing.assert_close(reply.log_probabilities, expected, atol=tolerance, rtol=0)
