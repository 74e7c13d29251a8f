"""What an evaluation does otherwise when its model is an OpenAI-compatible address."""

import asyncio
from typing import Any

from etude.core.errors import EtudeError
from etude.core.threads import run_blocking
from etude.evaluate.settings import EvaluationSettings
from etude.inference.endpoint import base_address
from etude.rollout.assembly import refuse_unless_diffusion
from etude.rollout.endpoint import EndpointRolloutBuilder
from etude.tasks.task import Task

_OWN_SIDE = ("name", "tool_format", "describe_tools")


def address_table(address: str) -> dict[str, Any]:
    """The counterpart of `model_table`."""
    return {"model": {"name": base_address(address)}, "sampling": {}, "blocks": {}, "endpoint": {}}


def met(settings: EvaluationSettings) -> EvaluationSettings:
    """The settings with the served model's name, which stands in for its weights when an evaluation resumes."""
    assert settings.endpoint
    model = settings.model
    if idle := [key for key in model.model_fields_set if key not in _OWN_SIDE]:
        raise EtudeError(f"model.{idle[0]} would do nothing, since the server holds the model. Remove it.")
    if model.tool_format not in ("auto", "plain") or (model.tool_format == "auto" and not model.describe_tools):
        raise EtudeError("The server writes and reads tool calls in its own way, unless model.tool_format is plain.")
    for schedule in settings.schedules().values():
        refuse_unless_diffusion(False, settings.sampling, schedule)
    return settings.model_copy(update={"endpoint": run_blocking(settings.endpoint.with_model(model.name))})


def chat_episodes(settings: EvaluationSettings, task: Task) -> EndpointRolloutBuilder:
    assert settings.endpoint
    model, places = settings.model, asyncio.Semaphore(settings.sampler_batch)
    is_plain = model.tool_format == "plain"
    return EndpointRolloutBuilder(task, model.name, settings.endpoint, is_plain, model.describe_tools, places)
