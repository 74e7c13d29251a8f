"""An agent that someone else wrote. It runs its own loop, and calls the policy through the OpenAI chat API."""

import socket
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from etude.core.environment import Environment, Limits
from etude.core.errors import EtudeError

MODEL = "policy"
"""The name under which the policy is listed. Requests may give any."""


@dataclass(frozen=True, slots=True)
class ChatEndpoint:
    """Where one episode's agent finds the policy. It stops answering when the episode ends."""

    base_url: str
    api_key: str
    model: str = MODEL


class AgentExitError(EtudeError):
    """The agent failed in a way that the policy can bring about. If the policy has replied, the episode is graded."""


class Harness(Environment):
    """An environment that asks for replies itself, in place of answering them."""

    limits: Limits = Limits()
    is_cut_off: ClassVar[bool] = False
    """Whether `run` is cancelled at a limit. Otherwise its requests are refused, and it can still give a reward."""

    async def listen(self) -> socket.socket:
        """A listening socket on the agent's own loopback. The episode serves it, and closes it."""
        return socket.create_server(("127.0.0.1", 0))

    @abstractmethod
    async def run(self, endpoint: ChatEndpoint) -> None:
        """Runs the agent to its end. `grade` follows, and is given the last reply."""
