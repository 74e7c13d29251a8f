"""One completion from a model or a run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.protocols import Request
from etude.core.randomness import derive_seed
from etude.core.recipes import override
from etude.core.records import Finish, Prompt, Tokens
from etude.core.settings import Settings
from etude.models.loading import load_policy
from etude.models.settings import InferenceSettings
from etude.sampling.local import local_sampler
from etude.workflows.interruption import run_blocking
from etude.workflows.opening import model_table


class GenerateSettings(Settings):
    model: InferenceSettings
    sampling: Decoding = Decoding(temperature=0)
    seed: int = 0


@dataclass(frozen=True)
class Completion:
    text: str
    ids: Tokens
    passes: int
    finish: Finish


def generate(
    model: str | Path, prompt: Prompt, overrides: Mapping[str, Any], *, raw: bool, checkpoint: str | int | None
) -> Completion:
    settings = GenerateSettings.parse(override(model_table(model, checkpoint), overrides))
    policy = load_policy(settings.model)
    tokens = policy.codec.encode_prompt(prompt, raw=raw)
    if len(tokens) >= policy.codec.context:
        raise EtudeError(
            f"The prompt has {len(tokens)} tokens, which fills the model's context of {policy.codec.context}."
        )
    request = Request(tokens, settings.sampling, derive_seed(settings.seed, "generate"))
    generation = run_blocking(local_sampler(policy, batch_size=1).sample(request))
    return Completion(policy.codec.decode(generation.tokens), generation.tokens, generation.passes, generation.finish)
