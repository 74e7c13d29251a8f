"""`etude generate`: one completion from a model or a run."""

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from etude.blocks.named.fixed import Fixed
from etude.blocks.schedule import Schedule
from etude.config.overrides import override
from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.protocols import ChatRenderer, Generation
from etude.core.randomness import derive_seed
from etude.core.records import Prompt, Tokens
from etude.core.settings import Settings, flatten
from etude.core.threads import run_blocking
from etude.core.views import MASK
from etude.data.messages import messages_of
from etude.inference.local import local_sampler
from etude.inference.run_settings import model_table
from etude.models.loading import load_policy
from etude.models.settings import InferenceSettings
from etude.report.terminal import Display
from etude.rollout.compatibility import refuse_before_loading
from etude.rollout.loading import make_builder, restore_planner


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


def generate(
    model: str | Path,
    prompt: Prompt,
    overrides: Mapping[str, Any],
    *,
    raw: bool,
    checkpoint: str | int | None,
    watch: Callable[[str], None] | None = None,
) -> tuple[str, Generation]:
    """The reply's text, and what was sampled. `watch` is shown a diffusion model's canvas after each pass."""
    try:
        prompt = prompt if isinstance(prompt, str) else messages_of(prompt)
    except ValueError as error:
        raise EtudeError(f"In the prompt, {error}") from error
    stored = model_table(model, checkpoint)
    settings = GenerateSettings.parse(override(stored, overrides))
    steps_at = None if "sampling.steps" in flatten(overrides) else stored["sampling"].get("max_tokens")
    sampling = settings.sampling.paced(steps_at)
    refuse_before_loading(settings.model, sampling, [settings.blocks])
    policy = load_policy(settings.model)
    builder = make_builder(policy, local_sampler(policy, batch_size=1), sampling, settings.blocks)
    restore_planner(builder.planner, settings.blocks, settings.model.name, Display().warn)
    show = (lambda canvas: watch(_with_masks(canvas, policy.renderer))) if watch else None
    seed = derive_seed(settings.seed, "generate")
    return run_blocking(builder.complete(prompt, sampling, seed, raw, show))


def _with_masks(canvas: Tokens, renderer: ChatRenderer) -> str:
    runs = ((is_masked, tuple(run)) for is_masked, run in itertools.groupby(canvas, lambda token: token == MASK))
    return "".join("\N{LIGHT SHADE}" * len(run) if is_masked else renderer.decode(run) for is_masked, run in runs)
