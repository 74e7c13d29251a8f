"""Every setting of an evaluation."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from etude.blocks.named.fixed import Fixed
from etude.blocks.schedule import Schedule
from etude.config.components import domain_of
from etude.core.decoding import Decoding
from etude.core.records import Split
from etude.core.settings import Settings, several
from etude.data.paths import LocalPath
from etude.evaluation import suite
from etude.inference.endpoint import Endpoint
from etude.inference.remote.settings import Servers
from etude.models.settings import InferenceSettings
from etude.tasks.task import Task


class EvaluationSettings(Settings):
    model: InferenceSettings
    checkpoint: Annotated[tuple[str, ...], BeforeValidator(several)] = ()
    """Of a run: steps, `best`, `latest` or `all`. Step 0 is the model that it started from."""
    task: Task | None = None
    """One task. By default, a run's own."""
    tasks: dict[str, Task] = Field(default_factory=dict)
    """Several tasks: their names, or a table from label to settings. `suite` is the benchmark; `false` drops one."""
    data: LocalPath | None = None
    """A folder with a subfolder of rows per task. With no task named, every task that it holds is evaluated."""
    split: Split = "test"
    """`train` attempts the training rows instead, for a difficulty map or a Block-R1 data set."""
    problems: PositiveInt | None = None
    """The most problems per domain, the same ones each time."""
    samples: int = Field(1, ge=1, le=2**16)
    """Attempts at each problem."""
    sampling: Decoding = Decoding(temperature=0)
    """Greedy for one sample, and at temperature 1 for more."""
    blocks: Schedule = Fixed()
    lengths: Annotated[tuple[PositiveInt, ...], BeforeValidator(several)] = ()
    """Several values of `sampling.max_tokens`, each evaluated by itself."""
    steps_at: PositiveInt | None = None
    """The length that takes `sampling.steps` passes; others take them in proportion. By default, a run's own."""
    block_sizes: Annotated[tuple[PositiveInt, ...], BeforeValidator(several)] = ()
    """Several fixed block sizes, each evaluated by itself, in place of `blocks`."""
    seed: int = 0
    sampler_batch: int = Field(128, ge=1)
    """The most completions decoded at once."""
    servers: Servers | None = None
    endpoint: Endpoint | None = None
    """For a model that is given as an OpenAI-compatible address."""

    def decodings(self) -> list[Decoding]:
        given = self.sampling.model_dump(exclude_unset=True)
        lengths = dict.fromkeys(self.lengths or [self.sampling.max_tokens])
        return [Decoding.parse(given | {"max_tokens": length}, "sampling.").paced(self.steps_at) for length in lengths]

    def schedules(self) -> dict[int | None, Schedule]:
        return {size: Fixed(size=size) for size in self.block_sizes} or {None: self.blocks}

    def labelled_tasks(self) -> dict[str, Task]:
        tasks = {domain_of(self.task.name): self.task} if self.task else self.tasks
        return suite.with_local_copies(tasks, self.data, self.split) if self.data else tasks

    @field_validator("tasks", mode="before")
    @classmethod
    def _expand(cls, tasks: Mapping[str, Any]) -> dict[str, Any]:
        members = dict.fromkeys(suite.SUITE, True) if tasks.get("suite", False) is not False else {}
        if tasks.get("suite", True) not in (True, False, {}):
            raise ValueError("the suite has no settings of its own. Give them per task, as in tasks.gsm8k.shots=3.")
        expanded = {}
        for label, task in {**members, **tasks, "suite": False}.items():
            if not re.fullmatch(r"[\w-]{1,100}", label):
                raise ValueError(f"'{label}' is neither a task nor a label of letters, digits, _ and -.")
            if task is not False:
                expanded[label] = label if task is True else {"name": label, **task} if isinstance(task, dict) else task
        return expanded

    @model_validator(mode="after")
    def _refuse_clashes(self) -> Self:
        if bool(self.task) == bool(self.tasks):
            raise ValueError("Give either one task (task.name=gsm8k) or several (tasks=gsm8k,math or tasks=suite).")
        if self.servers and self.endpoint:
            raise ValueError("servers are sent a model's weights, and an address has none. Remove servers.")
        if self.servers and self.servers.refit != "folder":
            raise ValueError("an evaluation sends weights through its folder. Remove servers.refit.")
        sampling = self.sampling
        if sampling.temperature == 0 and (self.samples > 1 or sampling.truncates):
            raise ValueError(
                "greedy decoding has no use for samples, top_p, top_k or min_p. Raise sampling.temperature."
            )
        if self.steps_at and not sampling.steps:
            raise ValueError("steps_at does nothing without sampling.steps. Remove it.")
        if (largest := max(self.block_sizes, default=0)) > (shortest := min(self.lengths or [sampling.max_tokens])):
            raise ValueError(f"block_sizes has {largest}, which is longer than a completion of {shortest} tokens.")
        return self
