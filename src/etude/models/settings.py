"""The `model` table of a recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from etude.core.settings import Settings
from etude.data.paths import Source


class Size(Settings):
    """A model that starts from random weights."""

    width: int = Field(128, ge=2)
    """Of the hidden states. The MLP is three times as wide."""
    layers: int = Field(3, ge=1)
    """How many transformer layers it has."""
    heads: int = Field(4, ge=1)
    """How many attention heads share the width."""
    block_size: int | None = Field(None, ge=1)
    """Makes it block-causal, in SDAR's layout. Otherwise it is bidirectional, in LLaDA's."""
    context: int = Field(4096, ge=2)
    """The most tokens in a prompt and its completion together."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"width must be a multiple of twice the number of heads, which is {2 * self.heads}.")
        return self


class Scratch(Size):
    causal: Literal["qwen3", "qwen3_5_moe"] | None = None
    """Makes it autoregressive, with this architecture. Otherwise it is a diffusion model."""

    @model_validator(mode="after")
    def _refuse_idle_settings(self) -> Self:
        if self.causal and self.block_size:
            raise ValueError("block_size is for diffusion models, and causal makes an autoregressive one. Keep one.")
        return self


class Lora(Settings):
    rank: int = Field(16, ge=1)
    """A mixture's fused experts share it: each has this rank over the number that a token passes through."""
    alpha: int = Field(32, ge=1)
    """The adapter's output is scaled by alpha / rank."""
    targets: tuple[str, ...] = ()
    """Endings of the layers' names. `experts` names fused experts. By default, all but the head and routers."""


class InferenceSettings(Settings):
    """What it takes to sample from a model."""

    name: Source = Field(min_length=1)
    """A hub id (or `id@revision`), a model's or an adapter's folder, a run, or one of a run's checkpoints."""
    device: str = "auto"
    """A torch device. `auto` takes CUDA, ROCm or Apple's GPU where there is one."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The precision of matrix work. `auto` is bfloat16 where the hardware has it. Trained weights stay float32."""
    share_prompts: bool = True
    """Compute a prompt once for all its completions, if that is exact for the architecture."""
    quantise: bool = False
    """Hold the frozen projections and experts in 4 bits, as QLoRA does. It needs the `4bit` extra."""
    context: int | None = Field(None, ge=2)
    """The most tokens in a prompt and its completion together. By default, the model's own limit."""
    chat: bool = True
    """Put prompts in the model's chat template, if it has one."""
    chat_options: dict[str, bool | int | str] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    tool_format: Literal[
        "auto", "qwen3_xml", "hermes", "glm", "llama", "mistral", "harmony", "response_template", "plain"
    ] = "auto"
    """How replies spell tool calls. `auto` follows the chat template, and is `plain` if that has no known format."""
    describe_tools: bool = True
    """List an environment's tools in the prompt. A model that was trained on them can do without."""


class ModelSettings(InferenceSettings):
    """What it takes to train one."""

    name: Source = ""
    """A hub id (or `id@revision`), a model's or an adapter's folder, a run, or one of a run's checkpoints."""
    scratch: Scratch | None = None
    """In place of a name: a model of this size with random weights, and a tokenizer of bytes."""
    adapt_block_size: int | None = Field(None, ge=1)
    """Open an autoregressive Llama or Qwen as a diffusion model with blocks of this size, to be adapted by SFT."""
    lora: Lora | None = Lora()
    """`false` trains every weight."""
    freeze_router: bool = False
    """In a mixture of experts, leave the routers untrained and compute them in float32."""
    replay_routing: bool = False
    """In a mixture of experts, train each token through the experts that sampling chose for it."""
    activation_checkpointing: bool | Annotated[float, Field(gt=0, le=1)] | None = None
    """Recompute every layer in the backward pass, or this share of them. By default, as few as a pass needs to fit."""

    @model_validator(mode="before")
    @classmethod
    def _train_random_weights_whole(cls, table: Any) -> Any:
        return (
            {"lora": None, **table} if isinstance(table, dict) and table.get("scratch") not in (None, False) else table
        )

    @model_validator(mode="after")
    def _refuse_clashes(self) -> Self:
        if bool(self.name) == bool(self.scratch):
            raise ValueError("has both a name and scratch. Set model.scratch=false." if self.name else "needs a name.")
        if self.scratch and (self.lora or self.adapt_block_size):
            raise ValueError("scratch has no pretrained weights for lora or adapt_block_size to build on.")
        if self.quantise and not self.lora:
            raise ValueError("quantise freezes the weights, so it needs lora.")
        return self
