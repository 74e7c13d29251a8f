"""Connects a loaded model to a sampler and a block schedule. Training, evaluation and generation all start here."""

from collections.abc import Callable

from etude.blocks.planner import Planner
from etude.blocks.schedule import Schedule
from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.protocols import Generation, Request, Sampler
from etude.inference.local import local_sampler
from etude.inference.remote.job import Job
from etude.inference.remote.sampler import RemoteSampler
from etude.inference.remote.settings import Servers
from etude.inference.run_settings import run_of
from etude.models.diffusion.lexicon import ModelLexicon
from etude.models.policy import Policy
from etude.rollout.builder import RolloutBuilder
from etude.rollout.compatibility import default_plan

_FREE_SETTINGS = ("size", "b1")
"""The settings of a schedule that its learnt state does not depend on."""


class NoSampler:
    """The `Sampler` of a run that never samples. A real one would load a whole copy of the model in every process."""

    async def sample(self, request: Request) -> Generation:
        raise NotImplementedError

    def forget(self, episode: int) -> None: ...

    async def refresh(self, version: int) -> None: ...

    async def release(self) -> None: ...

    async def aclose(self) -> None: ...


def make_sampler(
    policy: Policy, batch_size: int, servers: Servers | None, job: Job, cache_bytes: int | None = None
) -> Sampler:
    """A sampler in this process, or on `servers`. Call `refresh` before sampling, and `aclose` after."""
    return (
        RemoteSampler(policy, servers, job, batch_size) if servers else local_sampler(policy, batch_size, cache_bytes)
    )


def make_builder(
    policy: Policy, sampler: Sampler, decoding: Decoding, blocks: Schedule, seed: int = 0
) -> RolloutBuilder:
    """The policy's rollout builder, on any sampler. Several builders may share one sampler."""
    plan = default_plan(policy, decoding)
    return RolloutBuilder(policy.renderer, sampler, blocks.build(ModelLexicon(policy), seed), plan)


def restore_planner(planner: Planner, blocks: Schedule, model: str, warn: Callable[[str], None]) -> None:
    """Gives a planner the state that it had learnt by the checkpoint `model`, if its schedule learns."""
    if not planner.state_dict():
        return
    run = run_of(model)
    if not run or (trained := run.config().get("blocks", {})).get("name") != blocks.name:
        warn(f"{blocks.name} has learnt nothing here: {model} is not a checkpoint of a run that trained with it.")
        return
    table = blocks.to_table()
    if changed := sorted(key for key in {*table, *trained} - {*_FREE_SETTINGS} if table.get(key) != trained.get(key)):
        raise EtudeError(f"blocks.{changed[0]} differs from what {run.path} learnt its sizes with. Remove it.")
    step = next(step for step in run.checkpoints.steps() if run.checkpoints.path(step).samefile(model))
    try:
        planner.load_state_dict(run.checkpoints.state(step)["blocks"])
    except (KeyError, TypeError, ValueError) as error:
        raise run.checkpoints.damaged(step, error) from error
