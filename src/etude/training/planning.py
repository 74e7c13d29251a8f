"""Fits a run to its devices before anything is loaded, by choosing the settings that the user left open.

A plan is never stored: a run that resumes on other devices gets another. On a CPU it only has layers recomputed,
which changes no number, so that a run gives the same results whatever memory the machine has.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from etude.core.errors import EtudeError
from etude.core.records import Problem
from etude.core.sequences import spread
from etude.core.settings import Settings
from etude.learner.micro_batches import pass_tokens
from etude.models.hardware import choose_device, choose_dtype, device_memory
from etude.models.loading import reopened
from etude.models.outline import is_at_hand, outline
from etude.models.policy import Policy
from etude.models.settings import Lora, ModelSettings
from etude.runs.run import locate_model
from etude.training.memory import GIB, GPU_RUNTIME, PROMPT_TOKENS, Hardware, MemoryEstimate, Parts, longest_row
from etude.training.recipe import Recipe

Table = TypeVar("Table", bound=Settings)

USABLE = 0.9
"""The share of the memory that a plan fills. The rest is for fragmentation, and for the estimate's error."""
CACHE_SHARE = 0.85
"""Of the room that is left for the cache. A layer's pages are copied when it grows, and by some attention kernels."""
SMALLER_PASSES = (4096, 2048, 1024)
"""Tokens. The first still keeps a GPU busy, so it comes before recomputation, and the others after."""
CHARACTERS_PER_TOKEN = 3


class TooLargeError(EtudeError):
    """No plan fits the run to its devices."""


@dataclass(frozen=True)
class MemoryPlan:
    estimate: MemoryEstimate
    """Its recipe has the chosen settings."""

    @property
    def recipe(self) -> Recipe:
        return self.estimate.recipe

    @property
    def has_sampler(self) -> bool:
        """Supervised training needs one only to evaluate, or for a schedule to read its copy of the embeddings."""
        recipe = self.recipe
        return not recipe.objective.supervised or bool(recipe.eval) or recipe.blocks.embeds

    @functools.cached_property
    def cache_bytes(self) -> int:
        """The limit of the paged cache. Under lag it shares the room with the update, and takes at most half."""
        estimate = self.estimate
        left = CACHE_SHARE * (self.free - _total(estimate.sampling(0)))
        if self.recipe.max_lag:
            leanest = _total(estimate.updating(estimate.largest_pass, self._recomputed_choices[-1]))
            left = min(estimate.full_cache, (left - leanest) / 2)
        return int(max(left, estimate.least_cache, 1))

    @property
    def cache_limit(self) -> int | None:
        """What the sampler is told. A CPU's has a limit of its own, which does not follow from the plan."""
        return None if self.estimate.hardware.kind == "cpu" else self.cache_bytes

    def recomputed_layers(self, tokens: int) -> int:
        """The fewest that a pass of this many tokens must recompute, unless the user has said."""
        free = self.free - self._beside_update
        fitting = (count for count in self._recomputed_choices if _total(self.estimate.updating(tokens, count)) <= free)
        return next(fitting, self._recomputed_choices[-1])

    def apply_to(self, policy: Policy) -> None:
        """Has each of its passes recompute the layers that this one must."""
        shares_prompts = policy.network.shares_prompts
        policy.recomputed_layers = lambda views: self.recomputed_layers(pass_tokens(views, shares_prompts))

    def phases(self) -> dict[str, Parts]:
        """The peak of each. Under lag, sampling goes on during the update."""
        estimate, tokens = self.estimate, self.estimate.largest_pass
        updating, resting = estimate.updating(tokens, self.recomputed_layers(tokens)), estimate.resting()
        if self.recipe.max_lag:
            return {"both": resting | updating | self._sampling}
        return {"update": resting | updating, "sampling": resting | self._sampling}

    @property
    def peak(self) -> float:
        return max(map(_total, self.phases().values()))

    @property
    def is_roomy(self) -> bool:
        return self.peak <= USABLE * self.estimate.hardware.room

    @property
    def may_fit(self) -> bool:
        return self.peak <= self.estimate.hardware.room

    def __str__(self) -> str:
        estimate, recipe = self.estimate, self.recipe
        recomputed, layers = self.recomputed_layers(estimate.largest_pass), estimate.model.layers
        is_open = recipe.model.activation_checkpointing is None
        choices = {
            f"passes of up to {estimate.largest_pass} tokens": True,
            f"{'up to ' * is_open}{recomputed} of {layers} layers recomputed": recomputed,
            f"{recipe.sampler_batch} completions at once": estimate.model.denoises and not recipe.servers,
            f"a cache of {self._sampling.get('cache', 0) / GIB:.1f} GiB": estimate.full_cache,
            "the model sharded": recipe.is_sharded and estimate.hardware.processes > 1,
            "the optimiser's state on the host": recipe.optimizer.offload,
        }
        return (
            f"Memory: about {self.peak / GIB:.1f} of {estimate.hardware.room / GIB:.1f} GiB for rows of {estimate.row} "
            f"tokens, with {', '.join(choice for choice, is_made in choices.items() if is_made)}."
        )

    def with_changes(self, changes: dict[str, Any]) -> Self:
        """The same plan, with other values for these dotted keys."""
        return type(self)(replace(self.estimate, recipe=_changed(self.recipe, changes)))

    @property
    def free(self) -> float:
        """The usable bytes beside what is held all the time."""
        return USABLE * self.estimate.hardware.room - _total(self.estimate.resting())

    @property
    def _sampling(self) -> Parts:
        return self.estimate.sampling(min(self.cache_bytes, self.estimate.full_cache)) if self.has_sampler else {}

    @functools.cached_property
    def _beside_update(self) -> float:
        return _total(self._sampling) if self.recipe.max_lag else 0

    @property
    def _recomputed_choices(self) -> Sequence[int]:
        share, layers = self.recipe.model.activation_checkpointing, self.estimate.model.layers
        return range(layers + 1) if share is None else [math.ceil(share * layers)]


def hardware_for(recipe: Recipe, processes: int, per_machine: int, gpu_gib: float | None = None) -> Hardware:
    """This machine's devices or, with `gpu_gib`, GPUs of that size."""
    if gpu_gib:
        return Hardware("gpu", gpu_gib * GIB, processes, 4 if recipe.model.dtype == "float32" else 2)
    device = choose_device(recipe.model.device)
    element, (free, total) = choose_dtype(recipe.model.dtype, device).itemsize, device_memory(device)
    if device.type in ("cpu", "mps"):
        return Hardware("cpu" if device.type == "cpu" else "unified", total / per_machine, processes, element)
    return Hardware("gpu", min(total, free + GPU_RUNTIME), processes, element)  # this process's context is not free


def plan_memory(
    recipe: Recipe, hardware: Hardware, problems: Sequence[Problem] = (), start: str = "", resumes: bool = False
) -> MemoryPlan:
    """The cheapest plan that fits. A run is refused if none would hold a single reply to an ordinary prompt.

    `start` is where the model is read, if not at its name. A run that `resumes` can no longer lower its token limit,
    and may never come near it, so a short reply is enough for it.
    """
    lengths = sorted(1 + len(str(problem.prompt)) // CHARACTERS_PER_TOKEN for problem in spread(problems, 1000))
    settings = reopened(recipe.model, start or recipe.model.name)
    model = outline(settings)
    row = longest_row(recipe, model, lengths[-1] if lengths else None)
    longest, teacher = min(lengths[-1] if lengths else PROMPT_TOKENS, row // 2), _local_teacher(recipe)
    estimate = MemoryEstimate(recipe, model, hardware, longest, row, outline(teacher) if teacher else None)
    if not (plan := _cheapest(estimate)).may_fit:
        prompt = lengths[len(lengths) // 2] if lengths else PROMPT_TOKENS
        reply = min(recipe.sampling.max_tokens, PROMPT_TOKENS if resumes or recipe.objective.supervised else math.inf)
        ordinary = replace(estimate, prompt=min(prompt, row // 2), row=int(min(row, prompt + reply)))
        if not (least := _cheapest(ordinary)).may_fit:
            ordinary = replace(ordinary, recipe=_changed(recipe, {"model": settings}))
            raise TooLargeError(
                f"The run does not fit: for rows of {ordinary.row} tokens it needs about {least.peak / GIB:.1f} GiB in "
                f"each process, of {hardware.room / GIB:.1f}.\n{_itemised(least)}\n"
                f"It would fit with any of these: {'; '.join(_remedies(ordinary, resumes))}."
            )
    return plan


def _local_teacher(recipe: Recipe) -> ModelSettings | None:
    teacher = recipe.objective.teacher
    return ModelSettings(name=locate_model(teacher.name), lora=None) if teacher and teacher.name else None


def _cheapest(estimate: MemoryEstimate) -> MemoryPlan:
    """The first plan that leaves room to spare, or else the smallest."""
    plans = []
    for plan in _candidates(MemoryPlan(estimate)):
        if plan.is_roomy:
            return plan
        plans.append(plan)
    return min(plans, key=lambda plan: plan.peak)


def _candidates(given: MemoryPlan) -> Iterator[MemoryPlan]:
    """From the fastest to the slowest: smaller passes, recomputation, sharding, and offloading."""
    recipe, hardware = given.recipe, given.estimate.hardware
    if hardware.kind == "cpu":
        yield given
        return
    is_quantised = recipe.model.quantise or given.estimate.model.is_stored_quantised
    must_be_whole = is_quantised or (recipe.servers and recipe.blocks.embeds)
    may_shard = recipe.parallel.shard is None and hardware.processes > 1 and not must_be_whole
    may_offload = recipe.optimizer.offload is None and hardware.kind == "gpu"
    offloading = [{}, *[{"optimizer.offload": True}] * may_offload]
    sharding = [{}, *[{"parallel.shard": True}] * (may_shard and not recipe.is_sharded)]
    smaller = (
        [] if recipe.micro_batch_tokens else [size for size in SMALLER_PASSES if size >= 2 * given.estimate.prompt]
    )
    for offload, shard in itertools.product(offloading, sharding):
        plan = _with_fitting_batch(given.with_changes(offload | shard))
        must_recompute = plan.recomputed_layers(plan.estimate.largest_pass) > 0
        if not (smaller and must_recompute and recipe.model.activation_checkpointing is None):
            yield plan
        yield from (plan.with_changes({"micro_batch_tokens": size}) for size in smaller)


def _with_fitting_batch(plan: MemoryPlan) -> MemoryPlan:
    """A diffusion model's pass computes many tokens for each row, so its batch is halved until that fits."""
    if not plan.estimate.model.denoises or "sampler_batch" in plan.recipe.model_fields_set:
        return plan
    room = plan.free / (1 + bool(plan.recipe.max_lag))
    while (rows := plan.recipe.sampler_batch) > 1 and _total(plan.estimate.sampling(0)) > room:
        plan = plan.with_changes({"sampler_batch": rows // 2})
    return plan


def _remedies(estimate: MemoryEstimate, resumes: bool) -> Iterator[str]:
    """Each change with which the run would fit. If it `resumes`, only those that need no new run."""
    recipe, hardware, model = estimate.recipe, estimate.hardware, estimate.recipe.model

    def fits(changes: dict[str, Any], **others: Any) -> bool:
        changed = _changed(recipe, changes)
        sizes = outline(changed.model) if "model.lora" in changes else estimate.model
        return _cheapest(replace(estimate, recipe=changed, model=sizes, **others)).is_roomy

    own = {
        "micro_batch_tokens": recipe.micro_batch_tokens,
        "model.activation_checkpointing": model.activation_checkpointing,
        "parallel.shard": recipe.parallel.shard,
        "optimizer.offload": recipe.optimizer.offload,
    }
    if (keys := [key for key, value in own.items() if value is not None]) and fits(dict.fromkeys(keys)):
        yield f"{' and '.join(keys)} left unset"
    if batch := next((rows for rows in _halved(recipe.sampler_batch, 1) if fits({"sampler_batch": rows})), None):
        yield f"sampler_batch={batch}"
    lengths = () if resumes else _halved(estimate.row - estimate.prompt, 128)
    if length := next((each for each in lengths if fits({}, row=estimate.prompt + each)), None):
        yield f"sampling.max_tokens={length}"
    if recipe.servers and not resumes and fits({"model.context": estimate.row}):
        yield f"model.context={estimate.row}"
    if not (model.scratch or resumes):
        lora = {} if model.lora else {"model.lora": Lora()}
        if lora and fits(lora):
            yield "model.lora=true"
        elif not model.quantise and fits(lora | {"model.quantise": True}):
            yield f"{'model.lora=true with ' * bool(lora)}model.quantise=true"
    if estimate.teacher and not resumes and fits({"objective.teacher.quantise": True}):
        yield "objective.teacher.quantise=true"
    if estimate.teacher and fits({}, teacher=None):
        yield "the teacher on a server, at objective.teacher.url"
    counts = (hardware.processes * 2**power for power in range(1, 9) if hardware.kind == "gpu")
    if count := next((each for each in counts if fits({}, hardware=replace(hardware, processes=each))), None):
        yield f"{count} such GPUs"
    yield f"{math.ceil(_cheapest(estimate).peak / USABLE / GIB)} GiB for each process"


def _halved(number: int, least: int) -> Iterator[int]:
    while (number := number // 2) >= least:
        yield number


def describe_memory(recipe: Recipe, processes: int, nodes: int, gpu_gib: float | None) -> list[str]:
    """For `--dry-run`: the plan of the largest stage, and its parts. `gpu_gib` plans for GPUs of that size."""
    start, stages = locate_model(recipe.model.name), (*(recipe.stages or {}).values(), recipe)
    for model in (reopened(recipe.model, start), *filter(None, map(_local_teacher, stages))):
        if not is_at_hand(model):
            return [f"Memory is not estimated without the model's sizes: hf download {model.name} config.json"]
    try:
        plans = [
            plan_memory(own, hardware_for(own, processes * nodes, processes, gpu_gib), (), start) for own in stages
        ]
    except TooLargeError as refusal:
        return str(refusal).splitlines()
    plan = max(plans, key=lambda plan: plan.peak)
    verdict = "It fits." if plan.is_roomy else "It may just fit." if plan.may_fit else "Such rows do not fit."
    return [f"{plan} {verdict}", _itemised(plan)]


def _itemised(plan: MemoryPlan) -> str:
    parts = max(plan.phases().values(), key=_total)
    return "  " + ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items() if size)


def _total(parts: Parts) -> float:
    return sum(parts.values())


def _changed(table: Table, changes: dict[str, Any]) -> Table:
    for key, value in changes.items():
        name, _, rest = key.partition(".")
        table = table.model_copy(update={name: _changed(getattr(table, name), {rest: value}) if rest else value})
    return table
