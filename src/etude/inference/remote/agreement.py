"""The start-up check that each server samples from the policy that the learner trains."""

from collections.abc import Mapping, Sequence

import torch

from etude.core.blocks import BlockPlan, Denoising
from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.protocols import Generation, Request
from etude.core.views import MASK, View
from etude.inference.remote.pool import Server
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.policy import Policy

TEMPERATURE = 1.5
"""Not 1, so that log-probs taken before the temperature show. High, so that unlikely tokens are compared too."""
_PROMPT = "name a river."
_SAMPLES, _TOKENS = 4, 16


def probes(policy: Policy) -> list[Request]:
    prompt = policy.renderer.encode_prompt(_PROMPT)[: policy.renderer.context // 2]
    decoding, plan = Decoding(max_tokens=_TOKENS, temperature=TEMPERATURE), None
    if isinstance(policy.network, DiffusionNetwork):  # in a single pass, so that one view holds every log-prob
        decoding, plan = decoding.model_copy(update={"steps": 1}), BlockPlan(_TOKENS)
    return [Request(prompt, decoding, seed, plan) for seed in range(_SAMPLES)]


@torch.no_grad()
def refuse_disagreement(policy: Policy, answers: Mapping[Server, Sequence[Generation]], tolerance: float) -> None:
    """`answers` are each server's to the `probes`, the same in every process."""
    requests = probes(policy)
    for server, generations in answers.items():
        theirs = torch.tensor([logprob for generation in generations for logprob in generation.logprobs])
        gap = torch.inf
        if all(0 <= token < policy.network.vocabulary for each in generations for token in each.tokens):
            ours = torch.cat([scores.logprobs for scores in policy.score(list(map(_view, requests, generations)))])
            gap = (ours.cpu() - theirs).abs().mean().item()
        if not gap <= tolerance:
            raise EtudeError(
                f"The log-probs of the server {server.address} differ from the learner's by {gap:.3g} a token, where "
                f"servers.tolerance is {tolerance:g}. It must hold the model that the run started from, at a like "
                "precision, and vLLM must be started with --logprobs-mode processed_logprobs."
            )


def _view(request: Request, generation: Generation) -> View:
    tokens, trace = generation.tokens, generation.extras.get(Denoising)
    seen, block_size = ((MASK,) * len(trace.canvas), trace.block_size) if trace else (tokens, None)
    return View(request.prompt, seen, tuple(range(len(tokens))), tokens, TEMPERATURE, block_size=block_size)
