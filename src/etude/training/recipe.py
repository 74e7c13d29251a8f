"""Every setting of a training run."""

import importlib.util
import re
from collections.abc import Mapping
from typing import Any, Literal, Self, TypeGuard, TypeVar

from pydantic import Field, PrivateAttr, model_validator

from etude.blocks.named.fixed import B1, Fixed
from etude.blocks.schedule import Schedule
from etude.config.overrides import fill_defaults, override, spelt_out
from etude.core.decoding import TRUNCATION_KEYS, Decoding
from etude.core.errors import EtudeError
from etude.core.settings import Settings, flatten
from etude.core.wording import counted
from etude.curricula.curriculum import Curriculum
from etude.curricula.named.orders import Shuffle
from etude.inference.remote.settings import Servers
from etude.learner.optimizer import OptimizerSettings
from etude.models.settings import ModelSettings
from etude.models.sharding import ParallelDims
from etude.objectives.estimators import UniformNoise
from etude.objectives.named.autoregressive import Grpo
from etude.objectives.objective import Objective
from etude.objectives.regularisers import Correction
from etude.objectives.surrogates import Unrewarded
from etude.objectives.uniform import for_uniform_noise
from etude.report.trackers import Trackers
from etude.rollout.compatibility import refuse_unless_diffusion
from etude.tasks.task import Task

FULL_FINE_TUNING_LR = 1e-6
LAG_CORRECTION = Correction(mode="mask", low=0.8, high=1.25)
"""A trust region around the sampler. The clip gives none, since a batch's first update has a ratio of 1."""
DEFAULT_OBJECTIVES = {False: "grpo", True: "d1"}
"""By whether the model denoises."""
_ORIGIN = ("name", "scratch", "adapt_block_size")

Table = TypeVar("Table", bound=Settings)


class Evaluation(Settings):
    """Held-out evaluation during training: before the first step, periodically, and after the last."""

    every: int = Field(50, ge=1)
    """Steps between evaluations."""
    first: int = Field(0, ge=0)
    """The step of the first one."""
    metric: str = "pass@1"
    """What `target` and the best checkpoint go by, as a mean over domains: also `pass@K` or `pass^K` of K samples."""
    target: float | None = Field(None, gt=0, le=1)
    """End the run at the first evaluation that reaches this."""
    problems: int | None = Field(256, ge=1)
    """The most problems per domain, the same ones each time. `false` is all."""
    samples: int = Field(1, ge=1)
    """Attempts at each problem."""
    temperature: float = Field(0.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    """Like `top_k` and `min_p`, as in `sampling`, whose own values do not apply here."""
    top_k: int = Field(0, ge=0)
    min_p: float = Field(0.0, ge=0, lt=1)
    max_tokens: int | None = Field(None, ge=1)
    """By default, `sampling.max_tokens`. If `sampling.steps` is set, it holds at this length too."""

    @model_validator(mode="after")
    def _refuse_idle_settings(self) -> Self:
        if self.temperature == 0 and (self.samples > 1 or self.decoding(Decoding()).truncates):
            raise ValueError("greedy decoding has no use for samples, top_p, top_k or min_p. Raise eval.temperature.")
        if self.metric not in (
            metrics := ["pass@1", *[f"pass{sign}{self.samples}" for sign in "@^" if self.samples > 1]]
        ):
            raise ValueError(f"with {counted(self.samples, 'sample')}, metric must be one of: {', '.join(metrics)}.")
        return self

    def is_due(self, step: int) -> bool:
        return step >= self.first and (step - self.first) % self.every == 0

    def decoding(self, training: Decoding) -> Decoding:
        changes = self.model_dump(include={"temperature", *TRUNCATION_KEYS})
        return training.model_copy(update={**changes, "max_tokens": self.max_tokens or training.max_tokens})


class Submission(Settings):
    """The `mllog` table of a recipe: what only the submitter knows. With it, a run writes `mlperf.log`."""

    benchmark: str = Field("qwen35_397b_grpo", min_length=1)
    org: str = Field("unnamed", min_length=1)
    platform: str = Field("unnamed", min_length=1)
    division: Literal["closed", "open"] = "closed"
    status: Literal["onprem", "cloud", "preview", "research"] = "research"
    cache_cleared: bool = False
    """Whether you emptied the systems' file caches before the run. etude does not."""

    def check(self) -> None:
        if not importlib.util.find_spec("mlperf_logging"):
            raise EtudeError("mllog needs an extra: pip install 'etude[mlperf]'. Or set mllog=false.")


class Recipe(Settings):
    steps: int = Field(100, ge=1)
    """Batches of rollouts to train on."""
    seed: int = 0
    """Every random stream derives from it."""
    prompts_per_step: int = Field(8, ge=1, le=2**20)
    """In the whole job, however many processes it has."""
    group_size: int = Field(8, ge=1, le=2**16)
    """Rollouts of each prompt. A step has `prompts_per_step` times this many."""
    micro_batch_tokens: int | None = Field(None, ge=1)
    """The most tokens in a training pass. It sets memory and speed, not the gradient. By default, by device."""
    sampler_batch: int = Field(128, ge=1)
    """The most completions decoded at once."""
    max_lag: int = Field(0, ge=0, le=64)
    """Begin a step's rollouts this many updates early, so that they run while the learner works. 0 is synchronous."""
    update_in_flight: bool = False
    """Give the sampler new weights without waiting for running episodes, which then span several versions."""
    checkpoint_every: int = Field(25, ge=1)
    """Steps between checkpoints."""
    keep_checkpoints: int = Field(1, ge=1)
    """How many of the newest to keep. The best is kept too."""
    model: ModelSettings
    task: Task
    objective: Objective = Grpo()
    curriculum: Curriculum = Shuffle()
    blocks: Schedule = Fixed()
    sampling: Decoding = Decoding()
    optimizer: OptimizerSettings = OptimizerSettings()
    eval: Evaluation | None = Evaluation()
    parallel: ParallelDims = ParallelDims()
    servers: Servers | None = None
    trackers: Trackers = Trackers()
    mllog: Submission | None = None
    stages: dict[str, "Recipe"] | None = None
    """What comes before this training, in order: each a table of the settings in which it differs."""

    _unnamed_objective: Mapping[str, Any] | None = PrivateAttr(None)
    """The `objective` table if it has no name, until the kind of model says whose it is."""

    @classmethod
    def resolve(cls, table: Mapping[str, Any], prefix: str = "") -> Self:
        """`parse`, with the defaults that follow from other settings."""
        recipe = cls._parse_for_any_model(fill_defaults(table, cls) | {"stages": None}, prefix)
        stages = {name: cls.resolve(own, f"stages.{name}.") for name, own in stage_tables(table, cls).items()}
        for name, stage in stages.items():
            if any(getattr(stage.model, key) != getattr(recipe.model, key) for key in _ORIGIN):
                raise EtudeError(f"stages.{name} names a model of its own, but one model passes through every stage.")
        changes: dict[str, Any] = {"stages": stages or None}
        if recipe.objective.supervised:
            changes["group_size"] = 1
        elif recipe.max_lag and recipe.objective.scores_as_sampled and _lacks_correction(recipe.objective):
            changes["objective"] = _with_implied(recipe.objective, {"correction": LAG_CORRECTION})
        if recipe.model.lora is None and "lr" not in recipe.optimizer.model_fields_set:
            changes["optimizer"] = recipe.optimizer.model_copy(update={"lr": FULL_FINE_TUNING_LR})
        return _with_implied(recipe, changes)

    @classmethod
    def _parse_for_any_model(cls, table: Mapping[str, Any], prefix: str) -> Self:
        """An objective without a name is read as the first default that takes its keys, until `suited_to`."""
        if not _is_unnamed(objective := table.get("objective")):
            return cls.parse(table, prefix)
        faults: dict[str, str] = {}
        for name in DEFAULT_OBJECTIVES.values():
            try:
                recipe = cls.parse({**table, "objective": {**objective, "name": name}}, prefix)
            except EtudeError as error:
                faults[str(error)] = f"If the model's default objective is {name}: {error}"
            else:
                recipe._unnamed_objective = objective
                return recipe
        raise EtudeError("\n".join(faults.values() if len(faults) > 1 else faults))

    def to_table(self) -> dict[str, Any]:
        table = super().to_table()
        if self.max_lag and self.objective.scores_as_sampled:
            table["objective"].setdefault("correction", False)  # or it would be read back as `LAG_CORRECTION`
        if stages := table.pop("stages", None):
            table["stages"] = {name: spelt_out(stage, table) for name, stage in stages.items()}
        return table

    @property
    def is_sharded(self) -> bool:
        """Whether several processes would each hold a slice of the model."""
        return self.model.lora is None if self.parallel.shard is None else self.parallel.shard

    def suited_to(self, denoises: bool, uniform_noise: bool = False) -> Self:
        """The recipe for a diffusion model, whose objective is by default d1, or for an autoregressive one.

        With `uniform_noise`, the model has no mask token, and the default is wd1.
        """
        refuse_unless_diffusion(denoises, self.sampling, self.blocks)
        if denoises and self.model.replay_routing:
            raise EtudeError("model.replay_routing is for autoregressive models: other masks choose other experts.")
        objective, default = self.objective, "wd1" if uniform_noise else DEFAULT_OBJECTIVES[denoises]
        is_unnamed = self._unnamed_objective is not None or "objective" not in self.model_fields_set
        if is_unnamed and objective.name != default:
            objective = Objective.parse({**(self._unnamed_objective or {}), "name": default}, "objective.")
        if uniform_noise:
            objective = for_uniform_noise(objective)
            if not self.blocks.only_sets_sizes:
                raise EtudeError(f"The schedule {self.blocks.name} needs a model with a mask token. Remove it.")
        elif isinstance(objective.estimator, UniformNoise):
            raise EtudeError("The uniform_noise estimator is only for a model whose noise is random tokens.")
        objective = objective.suited_to(denoises)
        if self.sampling.truncates and not objective.needs.supports:
            raise EtudeError(
                f"{_truncation(self.sampling)}: the {objective.estimator.name} estimator of {objective.name} scores "
                "the whole vocabulary, so it would train another policy than the one sampled. Remove it; "
                "evaluation has its own, under eval."
            )
        stages = self.stages and {name: own.suited_to(denoises, uniform_noise) for name, own in self.stages.items()}
        return self.model_copy(update={"objective": objective, "stages": stages})

    @model_validator(mode="after")
    def _refuse_clashes(self) -> Self:
        objective, sampling = self.objective, self.sampling
        if self.update_in_flight and not self.max_lag:
            raise ValueError("update_in_flight does nothing unless max_lag is at least 1.")
        if self.parallel.experts * self.parallel.replicas * self.parallel.tensor > 1 and not self.is_sharded:
            key = next(key for key in ("experts", "replicas", "tensor") if getattr(self.parallel, key) > 1)
            raise ValueError(f"parallel.{key} needs a sharded model. Set parallel.shard=true or model.lora=false.")
        if self.parallel.tensor > 1 and self.model.lora:
            raise ValueError("parallel.tensor cannot divide an adapter. Remove it, or set model.lora=false.")
        if self.is_sharded and self.model.quantise:
            raise ValueError("a base in 4 bits cannot be sharded. Remove model.quantise or parallel.shard.")
        if self.servers and self.servers.refit == "nccl" and self.model.lora:
            raise ValueError("servers.refit='nccl' sends whole weights. Remove it, or set model.lora=false.")
        if self.model.replay_routing and objective.supervised:
            raise ValueError(f"model.replay_routing needs the sampler's experts, and {objective.name} samples nothing.")
        if objective.teacher and objective.teacher.url and self.parallel.tensor > 1:
            raise ValueError(
                "parallel.tensor needs equal scores in all its processes, which a served teacher may not give."
            )
        if isinstance(objective.surrogate, Unrewarded) and self.curriculum.refill:
            raise ValueError(f"{objective.name} learns from every group, so curriculum.refill would only waste some.")
        if self.curriculum.grow and not objective.supervised:
            if self.curriculum.grow.start >= self.group_size:
                raise ValueError("curriculum.grow.start must be less than group_size, up to which groups grow.")
            if objective.needs.until_correct:
                raise ValueError(f"{objective.name} already stops at a right answer. Remove curriculum.grow.")
            if objective.needs.backsliding:
                raise ValueError("objective.estimator.only_backsliding already chooses groups. Remove curriculum.grow.")
            if not isinstance(self.blocks, Fixed | B1):
                raise ValueError(f"blocks.name={self.blocks.name} plans whole groups. Remove curriculum.grow.")
            if self.curriculum.retire:
                raise ValueError("curriculum.grow ends a group too soon for curriculum.retire to judge it. Keep one.")
            if self.mllog:
                raise ValueError("MLPerf's log states one size for every group and batch. Remove curriculum.grow.")
        if not self.task.is_rewarded and not objective.supervised:
            if not isinstance(objective.surrogate, Unrewarded):
                raise ValueError(f"{objective.name} learns from rewards, and task.verifier is false. Name a verifier.")
            if setting := self.curriculum.needing_rewards():
                raise ValueError(f"task.verifier is false, so curriculum.{setting} has no rewards to learn from.")
        if objective.minibatches > self.prompts_per_step:
            raise ValueError("objective.minibatches cannot exceed prompts_per_step, since groups stay whole.")
        if objective.supervised:
            if "group_size" in self.model_fields_set and self.group_size > 1:
                raise ValueError(f"{objective.name} has one solution per prompt. Set group_size=1.")
            if setting := self.curriculum.needing_rewards():
                raise ValueError(f"{objective.name} has no rewards for curriculum.{setting} to learn from. Remove it.")
            if sampling.temperature != 1:
                raise ValueError(f"{objective.name} samples nothing, so sampling.temperature would do nothing.")
            if sampling.truncates:
                raise ValueError(f"{objective.name} samples nothing, so {_truncation(sampling)} would do nothing.")
        elif sampling.temperature == 0:
            raise ValueError("sampling.temperature is 0, so every rollout of a group would be the same. Raise it.")
        elif sampling.top_k == 1:
            raise ValueError("sampling.top_k is 1, so every rollout of a group would be the same. Raise it.")
        elif self.group_size == 1 and objective.advantage.baseline != "none":
            raise ValueError(f"{objective.name} compares the rollouts of a prompt, so group_size must be at least 2.")
        return self


def _with_implied(settings: Table, defaults: Mapping[str, Any]) -> Table:
    """A copy with values that follow from other settings, and so do not count as set."""
    copy = settings.model_copy(update=defaults)
    copy.model_fields_set.intersection_update(settings.model_fields_set)
    return copy


def _truncation(sampling: Decoding) -> str:
    return ", ".join(f"sampling.{key}" for key in TRUNCATION_KEYS if sampling.is_changed(key))


def _is_unnamed(objective: Any) -> TypeGuard[Mapping[str, Any]]:
    return isinstance(objective, Mapping) and "name" not in objective


def _lacks_correction(objective: Objective) -> bool:
    return objective.correction is None and "correction" not in objective.model_fields_set


def stage_tables(table: Mapping[str, Any], kind: type[Settings]) -> dict[str, dict[str, Any]]:
    """The whole table of each earlier stage, in order. A stage is the recipe with some settings changed."""
    shared, stages = {key: value for key, value in table.items() if key != "stages"}, table.get("stages") or {}
    if not isinstance(stages, Mapping):
        raise EtudeError("stages is a table with a table for each earlier stage, such as [stages.sft].")
    tables = {}
    for name, changes in stages.items():
        if changes is False:
            continue
        if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
            raise EtudeError(f"The stage '{name}' needs a name of letters, digits, _ and -, since it names a folder.")
        # Were it inherited, giving the run more steps would change a stage that has finished.
        if not isinstance(changes, Mapping) or "steps" not in changes or changes.get("stages"):
            raise EtudeError(f"stages.{name} must be a table that sets its own steps, and has no stages of its own.")
        whole, own = override(shared, changes, kind), flatten(changes)
        objective = whole.get("objective", {})
        if not _is_unnamed(objective) and Objective.parse(objective, f"stages.{name}.objective.").supervised:
            unsampled = {"group_size": 1, "sampling.temperature": 1.0}
            unsampled |= {f"sampling.{key}": getattr(Decoding(), key) for key in TRUNCATION_KEYS}
            whole = override(whole, {key: value for key, value in unsampled.items() if key not in own})
            whole["curriculum"] = override({}, changes).get("curriculum", "shuffle")  # the run's may need rewards
        tables[name] = whole
    return tables
