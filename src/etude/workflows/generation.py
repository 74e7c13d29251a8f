"""One completion from a model or a run."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from etude.blocks.named.fixed import Fixed
from etude.blocks.planner import Occasion
from etude.blocks.schedule import Schedule
from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.protocols import Codec, Request
from etude.core.randomness import derive_seed
from etude.core.recipes import override
from etude.core.records import Finish, Problem, Prompt, Tokens
from etude.core.settings import Settings
from etude.core.threads import run_blocking
from etude.core.views import MASK
from etude.episodes.dialogue import Dialect
from etude.models.loading import load_policy
from etude.models.settings import InferenceSettings
from etude.report.terminal import Display
from etude.sampling.local import local_sampler
from etude.tasks.prompts import begun_reply, messages_of
from etude.workflows.assembly import learnt_planner
from etude.workflows.opening import model_table
from etude.workflows.pairing import refuse_before_loading


class GenerateSettings(Settings):
    model: InferenceSettings
    sampling: Decoding = Decoding(temperature=0)
    blocks: Schedule = Fixed()
    seed: int = 0

    @model_validator(mode="after")
    def _refuse_idle_settings(self) -> Self:
        if self.sampling.temperature == 0 and self.sampling.truncates:
            raise ValueError("greedy decoding has no use for top_p, top_k or min_p. Raise sampling.temperature.")
        return self


@dataclass(frozen=True)
class Completion:
    text: str
    ids: Tokens
    passes: int
    finish: Finish


def generate(
    model: str | Path,
    prompt: Prompt,
    overrides: Mapping[str, Any],
    *,
    raw: bool,
    checkpoint: str | int | None,
    watch: Callable[[str], None] | None = None,
) -> Completion:
    """`watch` is shown a diffusion model's canvas after each pass."""
    try:
        prompt = prompt if isinstance(prompt, str) else messages_of(prompt)
    except ValueError as error:
        raise EtudeError(f"In the prompt, {error}") from error
    settings = GenerateSettings.parse(override(model_table(model, checkpoint), overrides))
    refuse_before_loading(settings.model, settings.sampling, [settings.blocks])
    policy = load_policy(settings.model)
    planner = learnt_planner(settings.blocks, policy, settings.model.name, Display().warn)
    dialect, asked = Dialect(policy.codec), planner.instruct(prompt)
    tokens = policy.codec.encode_prompt(asked, raw=True) if raw else dialect.opening(asked)
    if len(tokens) >= policy.codec.context:
        raise EtudeError(f"The prompt fills the model's context of {policy.codec.context} tokens.")
    [choice] = planner.plan(Occasion(Problem("prompt", "generate", prompt, {}), tokens, settings.sampling.max_tokens))
    show = (lambda canvas: watch(_with_masks(canvas, policy.codec))) if watch else None
    request = Request(tokens, settings.sampling, derive_seed(settings.seed, "generate"), choice.plan, watch=show)
    generation = run_blocking(local_sampler(policy, batch_size=1).sample(request))
    text = dialect.before(generation.tokens, tokens, begun_reply(prompt)) + planner.answer(generation.tokens)[0]
    return Completion(text, generation.tokens, generation.passes, generation.finish)


def _with_masks(canvas: Tokens, codec: Codec) -> str:
    runs = ((is_masked, tuple(run)) for is_masked, run in itertools.groupby(canvas, lambda token: token == MASK))
    return "".join("\N{LIGHT SHADE}" * len(run) if is_masked else codec.decode(run) for is_masked, run in runs)
