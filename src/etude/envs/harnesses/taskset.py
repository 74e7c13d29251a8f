"""A task set of the package verifiers, whose own harness plays each task against the episode's endpoint."""

import asyncio
import contextlib
import copy
import inspect
import statistics
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

import verifiers.v1 as vf

from etude.core.errors import EtudeError
from etude.core.harness import ChatEndpoint
from etude.core.records import Row


class TasksetPlayer:
    def __init__(self, taskset: str, settings: Mapping[str, Any], turns: int) -> None:
        """`settings` is verifiers' own `env` table."""
        table = copy.deepcopy(dict(settings))
        table["taskset"] = {**table.get("taskset", {}), "id": taskset}
        try:
            config = vf.resolve_env_config(table)
            agents = {role: own for role, own in config if isinstance(own, vf.AgentConfig)}
            local = {role: _run_locally(own, taskset) for role, own in agents.items() if not _has_runtime(table, role)}
            self._role = _policy_role(agents)
            agents |= local
            if agents[self._role].max_turns is None:  # Stopped by verifiers, and not by a refusal, it is still scored.
                agents[self._role] = agents[self._role].model_copy(update={"max_turns": turns})
            self._env = vf.load_environment(config.model_copy(update=agents))
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            raise EtudeError(f"task.taskset: verifiers cannot load {taskset}. {error}") from error
        self._task_class = self._env.taskset.task_type()
        for role, agent in local.items():
            if _runs_code(vf.load_harness(agent.harness), self._task_class):
                raise EtudeError(
                    f"{taskset} may run code that the model wrote, so say where: task.env.{role}.runtime.type=docker, "
                    "or another of verifiers' runtimes. With subprocess, that code runs on this machine, as you."
                )
        self._playing, self._is_up = 0, False
        self._turnstile, self._resources = asyncio.Lock(), contextlib.AsyncExitStack()

    def rows(self, most: int | None) -> Iterator[Row]:
        if most is None and not self._env.taskset.bounded:
            raise EtudeError("This task set has no end. Set task.take to the number of tasks to use.")
        for task in self._env.taskset if most is None else self._env.taskset.take(most):
            yield {"prompt": task.data.prompt_text, "data": task.data.model_dump(mode="json")}

    async def play(self, row: Row, endpoint: ChatEndpoint) -> float:
        """The trace's reward. The task is built again from its data, as on verifiers' own server."""
        data = self._task_class.data_type().model_validate(row["data"])
        [slot] = self._env.slots(self._task_class(data, self._env.config.taskset.task))
        client = vf.EvalClientConfig(base_url=endpoint.base_url, api_key_var="", headers={"api-key": endpoint.api_key})
        async with self._serving():
            episode = await self._env.run_slot(slot, vf.ModelContext(endpoint.model, client))
        if not episode.ok:
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            raise EtudeError("; ".join(f"{error.type}: {error.message}" for error in errors) or "The episode failed.")
        return statistics.fmean(trace.reward for trace in episode.traces if trace.agent.name == self._role)

    @contextlib.asynccontextmanager
    async def _serving(self) -> AsyncIterator[None]:
        """What episodes share, such as tool servers, is up while any of them is open."""
        self._playing += 1
        try:
            async with self._turnstile:
                if not self._is_up:
                    await self._resources.enter_async_context(self._env.serving())
                    self._is_up = True
            yield
        finally:
            self._playing -= 1
            async with self._turnstile:
                if not self._playing:
                    self._is_up = False
                    await self._resources.aclose()


def _policy_role(agents: Mapping[str, Any]) -> str:
    """All that comes through the endpoint is trained on, so a judge or a simulated user must have another address."""
    roles = [role for role, agent in agents.items() if agent.client is None]
    if len(roles) != 1:
        raise EtudeError(
            f"Exactly one of the agents {', '.join(agents)} is trained: the one without a client. "
            "Give each other one its task.env.ROLE.client and task.env.ROLE.model."
        )
    return roles[0]


def _has_runtime(table: Mapping[str, Any], role: str) -> bool:
    return "runtime" in table.get(role, {})


def _run_locally(agent: Any, taskset: str) -> Any:
    """verifiers' defaults are a shell in a rented sandbox. Here they are a plain chat, with the task's own tools."""
    name = "null" if (default := vf.default_harness_id(taskset)) == "bash" else default
    harness = agent.harness or vf.harness_config_type(name)(id=name)
    return agent.model_copy(update={"runtime": vf.SubprocessConfig(), "harness": harness})


def _runs_code(harness: Any, task_class: Any) -> bool:
    """Whether the harness runs commands, or a hook is handed the runtime after a reply, as to run tests."""
    methods = (method for _, method in inspect.getmembers(task_class, inspect.isfunction))
    scorers = (method for method in methods if hasattr(method, "reward") or hasattr(method, "metric"))
    uses_runtime = any("runtime" in inspect.signature(method).parameters for method in scorers)
    finalizes = task_class.finalize is not vf.Task.finalize
    return bool(harness.EXECUTES_CODE or task_class.NEEDS_CONTAINER or uses_runtime or finalizes)
