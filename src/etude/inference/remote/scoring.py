"""Scoring on a server, as a teacher does: `etude serve`'s `/score_views`, and vLLM's `prompt_logprobs`."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from pydantic import BaseModel, ConfigDict, Field

from etude.core.errors import EtudeError
from etude.core.views import MASK, View
from etude.inference.remote.wire import LEAST_LOGPROB, Json
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.hardware import enter_device
from etude.models.network import Network
from etude.models.policy import Policy

LARGEST_PASS = 8192
"""The most tokens in a request of several views, counting each as long as the longest."""
AUTOREGRESSIVE = "an autoregressive model"


def kind_of(network: Network) -> str:
    """Models of one kind read a view alike."""
    if not isinstance(network, DiffusionNetwork):
        return AUTOREGRESSIVE
    return f"a {'block-causal' if network.block_causal else 'bidirectional'} diffusion model"


class WireView(BaseModel):
    """The fields of a `View` that a teacher reads."""

    model_config = ConfigDict(extra="forbid", from_attributes=True, allow_inf_nan=False)

    prompt: tuple[int, ...] = Field(min_length=1)
    tokens: tuple[int, ...]
    positions: tuple[int, ...] = Field(min_length=1)
    targets: tuple[int, ...]
    temperature: float = Field(1.0, gt=0)
    centred: bool = False
    clean: tuple[int, ...] = ()
    block_size: Annotated[int, Field(ge=1, le=2**24)] | None = None
    block_ends: tuple[Annotated[int, Field(ge=1, le=2**24)], ...] = ()


class ScoreRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    views: list[WireView] = Field(min_length=1)

    @torch.no_grad()
    def logprobs(self, policy: Policy) -> list[list[float]]:
        self._check(policy)
        enter_device(policy.device)
        scores = policy.score([View(**dict(view)) for view in self.views])
        return [each.logprobs.nan_to_num(torch.nan, neginf=LEAST_LOGPROB).tolist() for each in scores]

    def _check(self, policy: Policy) -> None:
        """An index out of range would end the process on an accelerator."""
        network, context = policy.network, policy.renderer.context
        longest = max(len(view.prompt) + len(view.tokens) for view in self.views)
        if longest > context or (len(self.views) > 1 and len(self.views) * longest > LARGEST_PASS):
            raise EtudeError(f"A request may hold one view of {context} tokens, or {LARGEST_PASS} tokens in several.")
        least = MASK if isinstance(network, DiffusionNetwork) else 0
        for view in self.views:
            shown = (*view.prompt, *view.tokens, *view.clean, *view.targets)
            if min(shown) < least or max(shown) >= network.vocabulary or MASK in view.targets:
                raise EtudeError(f"Token ids must be from 0 to {network.vocabulary - 1}.")
            if not (_rises(-1, *view.positions, len(view.tokens)) and len(view.targets) == len(view.positions)):
                raise EtudeError("A view's positions must rise within its tokens, and each needs one target.")
            if not _rises(*view.block_ends) or len(view.clean) not in (0, len(view.tokens)):
                raise EtudeError("A view's block_ends must rise, and clean must be as long as its tokens.")


def _rises(*numbers: int) -> bool:
    return all(first < second for first, second in itertools.pairwise(numbers))


def score_body(views: Sequence[View]) -> Json:
    return {"views": [WireView.model_validate(view).model_dump(exclude_defaults=True) for view in views]}


def vllm_body(view: View, model: str) -> Json:
    """vLLM scores only a prompt, and always at temperature 1. It must also write a token, which is not used."""
    prompt = [*view.prompt, *view.tokens[: view.positions[-1] + 1]]
    return {"model": model, "prompt": prompt, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}


def vllm_logprobs(answer: Mapping[str, Any], view: View) -> list[float]:
    """`prompt_logprobs` has an entry for each token of the prompt, keyed by its id."""
    entries = answer["choices"][0]["prompt_logprobs"][len(view.prompt) :]
    pairs = zip(view.positions, view.targets, strict=True)
    logprobs = [float(entries[place][str(target)]["logprob"]) for place, target in pairs]
    if max(logprobs) > 1e-3:
        raise EtudeError("The teacher's server gives logits. Start vLLM without --logprobs-mode.")
    return logprobs
