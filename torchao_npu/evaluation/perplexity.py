"""Perplexity, and how far a model's predictions are from a reference model's."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.no_grad()
def evaluate(model: Any, windows: Iterable[Tensor], reference: Any = None) -> dict[str, float]:
    """Score the prediction of every token but the first of each 1-D window of token ids.

    Always gives `perplexity`, `windows` and `tokens`. With a reference, also
    `reference_perplexity`, `perplexity_ratio`, `kl_divergence` (mean nats, from the reference)
    and `top1_agreement`.
    """
    count = tokens = agreed = 0
    loss = reference_loss = divergence = 0.0
    for window in windows:
        count += 1
        ours = _log_probabilities(model, window)
        targets = window[1:].to(ours.device)
        tokens += len(targets)
        loss += F.nll_loss(ours, targets, reduction="sum").item()
        if reference is None:
            continue
        theirs = _log_probabilities(reference, window).to(ours.device)
        if theirs.shape != ours.shape:
            raise ValueError(
                f"The reference has {theirs.shape[1]} tokens in its vocabulary and the model "
                f"{ours.shape[1]}; give the float model that this one was made from."
            )
        reference_loss += F.nll_loss(theirs, targets, reduction="sum").item()
        divergence += F.kl_div(ours, theirs, reduction="sum", log_target=True).item()
        agreed += int((ours.argmax(-1) == theirs.argmax(-1)).sum())
    if not tokens:
        raise ValueError("There is nothing to score; give a window of at least two tokens.")
    if not math.isfinite(loss + reference_loss):
        raise ValueError("A model gave NaN or infinite logits; in float16, try float32 instead.")
    scores = {"perplexity": math.exp(loss / tokens), "windows": count, "tokens": tokens}
    if reference is not None:
        scores["reference_perplexity"] = math.exp(reference_loss / tokens)
        scores["perplexity_ratio"] = math.exp((loss - reference_loss) / tokens)
        scores["kl_divergence"] = divergence / tokens
        scores["top1_agreement"] = agreed / tokens
    return scores


def _log_probabilities(model: Any, window: Tensor) -> Tensor:
    logits = model(window[None].to(model.device), use_cache=False).logits
    return logits[0, :-1].float().log_softmax(-1)
