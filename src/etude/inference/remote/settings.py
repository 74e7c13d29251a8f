"""The `servers` table of a recipe."""

import importlib.util
import os
import re
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from etude.core.errors import EtudeError
from etude.core.settings import Settings

TOKEN_VARIABLE = "ETUDE_SERVER_TOKEN"


class Servers(Settings):
    """Where rollouts are sampled, in place of the trainer's own process: `vllm serve` or `etude serve`."""

    addresses: tuple[str, ...] = Field(min_length=1)
    """Each as `host:port` or a URL. One string may hold several, between commas."""
    refit: Literal["folder", "nccl"] = "folder"
    """How new weights reach the servers: through the run's folder, as an adapter always does, or by vLLM's transfer."""
    concurrency: int = Field(256, ge=1)
    """The most requests that one process has open at one server."""
    retries: int = Field(3, ge=0, le=10)
    """How often a failed request is repeated before its server is dropped."""
    timeout: float = Field(120.0, gt=0)
    """Seconds that a server may take to start, or to answer a health check. A completion may take any time."""
    tolerance: float = Field(0.1, gt=0)
    """The largest mean gap between a server's log-probs and the learner's, at start-up."""

    def check(self) -> None:
        """Refuses what this machine lacks."""
        read_token()
        if self.refit == "nccl" and importlib.util.find_spec("vllm") is None:
            raise EtudeError("servers.refit='nccl' needs vLLM beside the trainer. Install it, or remove the setting.")

    @field_validator("addresses", mode="before")
    @classmethod
    def _split(cls, addresses: Any) -> Any:
        return addresses.replace(",", " ").split() if isinstance(addresses, str) else addresses

    @field_validator("addresses")
    @classmethod
    def _as_urls(cls, addresses: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(_url, addresses)))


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
