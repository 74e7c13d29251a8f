"""The `servers` table of a recipe."""

import importlib.util
import math
import os
import re
import shlex
import shutil
import sysconfig
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, field_validator, model_validator

from etude.core.errors import EtudeError
from etude.core.settings import Settings, several

TOKEN_VARIABLE = "ETUDE_SERVER_TOKEN"
ASLEEP_BYTES = 2**31
"""An estimate of what a sleeping vLLM keeps on each GPU: its CUDA context and graphs."""


class Vllm(Settings):
    """Has etude start vLLM, and stop it. It runs on the learner's GPUs, unless `gpus` or `nodes` gives it its own."""

    program: str = Field("vllm", min_length=1)
    """The `vllm` command, which may belong to another environment."""
    gpus: Annotated[tuple[Annotated[int, Field(ge=0)], ...], BeforeValidator(several)] = ()
    """Which GPUs it gets on each of the learner's machines, such as `6,7`."""
    nodes: int = Field(0, ge=0)
    """How many nodes of the Slurm job it gets, with all their GPUs."""
    tensor_parallel: int = Field(1, ge=1)
    """How many GPUs make one server."""
    memory: float | None = Field(None, gt=0, le=1)
    """The share of each GPU that it fills. On the learner's GPUs, by default what the learner leaves between steps."""
    options: str = ""
    """More of vLLM's flags, as in a shell. They come after etude's own, and so override them."""

    @property
    def shares_gpus(self) -> bool:
        return not (self.gpus or self.nodes)

    def gpus_per_node(self, processes: int) -> int:
        """What a Slurm job must ask for, with this many of the learner's processes on a node. It sees no others."""
        if self.nodes:
            return math.ceil(processes / self.tensor_parallel) * self.tensor_parallel
        return max([processes, *(gpu + 1 for gpu in self.gpus)])

    @model_validator(mode="after")
    def _refuse_clashes(self) -> Self:
        if self.gpus and self.nodes:
            raise ValueError("gpus puts vLLM on the learner's machines, and nodes on others. Keep one.")
        if len(set(self.gpus)) < len(self.gpus) or len(self.gpus) % self.tensor_parallel:
            raise ValueError(f"gpus must list a multiple of {self.tensor_parallel} different GPUs.")
        shlex.split(self.options)  # which raises at an unclosed quote
        return self


class Servers(Settings):
    """Where rollouts are sampled, in place of the trainer's own process: on vLLM, or on `etude serve`."""

    vllm: Vllm | None = None
    addresses: tuple[str, ...] = ()
    """Servers that you started, each as `host:port` or a URL. One string may hold several, between commas."""
    refit: Literal["folder", "nccl"] = "folder"
    """How new weights reach the servers: through the run's folder, as an adapter always does, or by vLLM's transfer."""
    concurrency: int = Field(256, ge=1)
    """The most requests that one process has open at one server."""
    retries: int = Field(3, ge=0, le=10)
    """How often a failed request is repeated before its server is dropped."""
    timeout: float = Field(900.0, gt=0)
    """Seconds that a server may take to start, or to load weights. A completion may take any time."""
    silence: float = Field(50.0, gt=0)
    """Seconds without a sign of life after which a server counts as frozen."""
    tolerance: float = Field(0.1, gt=0)
    """The largest mean gap between a server's log-probs and the learner's, when it joins."""

    def check(self, lag: int = 0) -> None:
        """Refuses what cannot work on this machine. `lag` is that of a learner on GPUs."""
        read_token()
        if self.refit == "nccl" and importlib.util.find_spec("vllm") is None:
            raise EtudeError("servers.refit='nccl' needs vLLM beside the trainer. Install it, or remove the setting.")
        if not self.vllm:
            return
        if not find_program(self.vllm.program):
            raise EtudeError(
                f"There is no program '{self.vllm.program}'. Install vLLM, in any environment, and set "
                "servers.vllm.program to the path of its `vllm` command."
            )
        if self.vllm.shares_gpus and lag:
            raise EtudeError(
                "On the learner's GPUs vLLM sleeps while the learner works, so max_lag must be 0. "
                "Or give it its own, with servers.vllm.gpus or servers.vllm.nodes."
            )

    @model_validator(mode="after")
    def _refuse_clashes(self) -> Self:
        if self.vllm and self.addresses:
            raise ValueError("vllm has etude start the servers. To use those at addresses, add servers.vllm=false.")
        if not self.vllm and not self.addresses:
            raise ValueError("set either servers.vllm=true, which starts vLLM, or servers.addresses.")
        if self.vllm and self.vllm.shares_gpus and self.refit == "nccl":
            raise ValueError(
                "refit='nccl' cannot send from a GPU to itself. Remove it, or set vllm.gpus or vllm.nodes."
            )
        return self

    @field_validator("addresses", mode="before")
    @classmethod
    def _split(cls, addresses: Any) -> Any:
        return addresses.replace(",", " ").split() if isinstance(addresses, str) else addresses

    @field_validator("addresses")
    @classmethod
    def _as_urls(cls, addresses: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(_url, addresses)))


def find_program(name: str) -> str | None:
    """On the PATH, or else in etude's own environment, which need not be activated."""
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    return shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))


def read_token() -> str | None:
    """It comes from the environment, so that no recipe, run folder or process list shows it."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise EtudeError(f"{TOKEN_VARIABLE} may hold only printable ASCII, without spaces.")
    return token or None


def _url(address: str) -> str:
    address = address.strip()
    parts = urlsplit(address if "://" in address else f"http://{address}")
    if parts.username is not None:
        raise ValueError(f"a password here would be stored with the run. Put a token in {TOKEN_VARIABLE}.")
    is_complete = parts.hostname and parts.port != 0 and (parts.port or "://" in address)
    if not is_complete or parts.scheme not in ("http", "https") or parts.query or parts.fragment:
        raise ValueError(f"'{address}' is neither host:port nor an http URL.")
    return parts.geturl().rstrip("/").removesuffix("/v1")
