"""`etude serve`: a rollout worker that samples with whatever weights a trainer or an evaluation last gave it."""

import ipaddress
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import uvicorn
from pydantic import Field

from etude.config.overrides import override
from etude.core.errors import EtudeError
from etude.core.settings import Settings
from etude.core.threads import run_blocking
from etude.inference.remote.routes import application
from etude.inference.remote.settings import TOKEN_VARIABLE
from etude.inference.remote.worker import RefusedError, Worker
from etude.inference.run_settings import model_table
from etude.models.hardware import choose_device
from etude.models.loading import load_adapter, load_policy
from etude.models.policy import Policy
from etude.models.settings import InferenceSettings
from etude.models.source import (
    ADAPTER_FILE,
    MOST_STACKED_ADAPTERS,
    SavedAdapter,
    read_json,
    reading,
    split_revision,
    unstack,
)
from etude.runs import checkpoints
from etude.runs.evaluation import EvaluationFolder
from etude.runs.run import RunFolder


class ServeSettings(Settings):
    model: InferenceSettings
    sampler_batch: int = Field(128, ge=1)
    """The most completions decoded at once."""


def serve(
    model: str | None,
    run: Path | None,
    overrides: Mapping[str, Any],
    *,
    host: str,
    port: int,
    token: str | None,
    announce: Callable[[str], None],
) -> None:
    """Runs until it is signalled. `announce` is given the address, once requests are answered there."""
    if model is None and run is None:
        raise EtudeError("There is nothing to serve. Give a MODEL, the --run whose weights to follow, or both.")
    if not token and not _is_loopback(host):
        raise EtudeError(f"Other machines could reach {host}. Set {TOKEN_VARIABLE}, here and for the trainer.")
    start = model_table(model)["model"] if model else {"name": run}
    settings = ServeSettings.parse(override({"model": start}, overrides))
    choose_device(settings.model.device)
    weights = _RunWeights(run, settings.model.name if model else None, overrides)
    worker = Worker(weights, settings.sampler_batch)

    async def work(listener: socket.socket) -> None:
        if model:
            await worker.hold(lambda: load_policy(settings.model), model)
        config = uvicorn.Config(application(worker, token), log_level="warning", timeout_graceful_shutdown=1)
        announce(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        await uvicorn.Server(config).serve([listener])

    with _listen(host, port) as listener:
        run_blocking(work(listener))


class _RunWeights:
    """Opens the folders that requests name. All that they rest on must be in the run, or be the model given."""

    def __init__(self, run: Path | None, model: str | None, overrides: Mapping[str, Any]) -> None:
        self._run = run and run.expanduser().resolve()
        self._overrides = overrides
        self._given: set[Path] = set()
        if model:
            base, stack = unstack(model)
            names = (base, *(adapter.name for adapter in stack))
            self._given = {Path(split_revision(name)[0]).resolve() for name in names}
        self._configs: object = None
        """Of what was last opened. An adapter with the same ones takes its place, and the base is not read again."""

    def swap(self, folder: Path, present: Policy) -> bool:
        folder = self._confined(folder)
        if not present.adapter or _configs_of(folder) != self._configs:
            return False
        weights = str(folder / ADAPTER_FILE)
        load_adapter(present.adapter, SavedAdapter(str(folder), present.adapter.active_peft_config, weights, None))
        return True

    def open(self, folder: Path) -> Policy:
        folder = self._confined(folder)
        table, _ = configs = _configs_of(folder)
        policy = load_policy(ServeSettings.parse(override({"model": table | {"name": folder}}, self._overrides)).model)
        self._configs = configs
        return policy

    def _confined(self, folder: Path) -> Path:
        if self._run is None:
            raise RefusedError(403, "It takes no new weights, since it was started without --run.")
        with reading(str(folder)):
            folder = layer = folder.resolve()
        if not folder.is_relative_to(self._run):
            raise RefusedError(
                403, f"It loads weights only from {self._run}. Start it with --run set to this job's --out."
            )
        for _ in range(MOST_STACKED_ADAPTERS):
            with reading(str(layer)):
                base = checkpoints.base_of(layer)
            if (
                base is None
                or (layer := (layer / base if base.startswith(".") else Path(base)).resolve()) in self._given
            ):
                break
            if not (base.startswith((".", "/")) and layer.is_relative_to(self._run)):  # or else a hub id
                raise RefusedError(403, f"The adapter rests on {base}, outside the run. Start it with that MODEL.")
        return folder


def _configs_of(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `model` table of the run or evaluation that wrote these weights, and their adapter's config, if any."""
    owners = (kind(folder.parent.parent) for kind in (RunFolder, EvaluationFolder))
    stored: dict[str, Any] = next((owner.config()["model"] for owner in owners if owner.exists and owner.has_begun), {})
    table = {key: stored[key] for key in stored.keys() & InferenceSettings.model_fields.keys() - {"device"}}
    with reading(str(folder)):
        return table, read_json(str(folder), checkpoints.ADAPTER_CONFIG)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise EtudeError(f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port.") from error
    # Connections inherit it. Without it, each answer's body waits some 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
