"""The interfaces between packages that may not import each other: state, chat rendering and sampling."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from etude.core.blocks import BlockPlan
from etude.core.decoding import Decoding
from etude.core.environment import Call, Message, Tool
from etude.core.needs import Needs
from etude.core.records import Finish, Prompt, Tokens


class Stateful(Protocol):
    """Anything with state that a checkpoint saves. The state is JSON, so that opening it runs no code."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class ChatRenderer(Protocol):
    """Turns messages into a model's token ids, and ids back into text."""

    stop_tokens: frozenset[int]
    describes_tools: bool

    @property
    def tool_format(self) -> str:
        """The name of the format in which its calls are read."""

    @property
    def has_own_calls(self) -> bool:
        """Whether its template lists tools and writes calls and results, in a format that etude reads or not."""

    def encode_prompt(self, prompt: Prompt, *, raw: bool = False, tools: Sequence[Tool] = ()) -> Tokens:
        """The prompt's ids, up to the start of the reply. At most the first `context` ids are returned."""

    def encode_history(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Tokens:
        """As `encode_prompt`, but as in `extend`, no text of what answers a reply becomes a control token."""

    def check_turns(self) -> None:
        """Raises if the chat template would not show the model what follows its replies."""

    def extend(self, tokens: Tokens, calls: Sequence[Call], observations: Sequence[Message]) -> Tokens:
        """`tokens`, which end in a reply with `calls`, then the observations and the start of the next reply."""

    def as_written(self, reply: Message) -> str:
        """A worked reply as the model would write it, with any calls and reasoning as its template spells them."""

    def encode_answer(self, answer: str, calls: Sequence[Call] = (), *, is_last: bool = True) -> Tokens:
        """The ids that the model would sample to give `answer` and stop.

        Some models stop with another token after `calls`, or when the conversation is to go on.
        """

    def parse_response(self, text: str, tools: Sequence[Tool]) -> Message:
        """A reply as transformers reads it by the tokenizer's `response_template`."""

    def pad(self, tokens: Tokens, length: int) -> Tokens:
        """An answer padded to `length`, as on a diffusion model's finished canvas."""

    def decode(self, tokens: Tokens) -> str:
        """The text of the ids, with all special tokens except those that end a turn or pad."""

    def opens_reasoning(self, prompt: Tokens) -> bool:
        """Whether the reply to these ids starts inside a `<think>` that they opened."""

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its completion may hold together."""


@dataclass(frozen=True, slots=True)
class Request:
    """Asks a sampler for one completion."""

    prompt: Tokens
    """Shorter than the model's context."""
    decoding: Decoding
    seed: int
    """The seed of this request's own random stream."""
    plan: BlockPlan | None = None
    """A diffusion model's blocks. By default they have the model's own size; Dream's sampler uses a single block."""
    needs: Needs = field(default_factory=Needs)
    watch: Callable[[Tokens], None] | None = None
    """Called with the canvas after each denoising pass, with `MASK` where nothing is revealed yet."""
    episode: int | None = None
    """An id shared by an episode's requests. The sampler may keep their cache until told to `forget`."""

    @property
    def records_supports(self) -> bool:
        return self.needs.supports and self.decoding.truncates


@dataclass(frozen=True, slots=True)
class Generation:
    """A sampler's answer to a request. The fields are those of a `Segment`, and the passes that it took."""

    tokens: Tokens
    logprobs: Sequence[float]
    versions: Sequence[int]
    finish: Finish
    passes: int
    extras: dict[type, Any] = field(default_factory=dict)


class Sampler(Protocol):
    """Samples token ids from the policy: `LocalSampler` in this process, or `RemoteSampler` on servers."""

    async def sample(self, request: Request) -> Generation:
        """One completion. Concurrent calls are batched."""

    def forget(self, episode: int) -> None:
        """Drops whatever was kept for an episode's next request."""

    async def refresh(self, version: int) -> None:
        """Loads the policy's current weights, under this version number. Requests may be under way."""

    async def release(self) -> None:
        """Frees the device's memory for the learner, until the next `refresh`. No request may be under way."""

    async def aclose(self) -> None:
        """Releases caches, connections and files."""
