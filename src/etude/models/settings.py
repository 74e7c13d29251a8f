"""The `model` table of a recipe."""

from typing import Literal

from pydantic import Field

from etude.core.paths import Source
from etude.core.settings import Settings


class Lora(Settings):
    rank: int = Field(16, ge=1)
    alpha: int = Field(32, ge=1)
    """The adapter's output is scaled by alpha / rank."""
    targets: tuple[str, ...] = ()
    """Endings of the names of the layers to adapt. By default, every linear layer but the head and MoE routers."""


class InferenceSettings(Settings):
    """What it takes to sample from a model."""

    name: Source = Field(min_length=1)
    """A hub id, a model's or an adapter's folder, a run, or one of a run's checkpoints."""
    device: str = "auto"
    """A torch device. `auto` takes CUDA, ROCm or Apple's GPU where there is one."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The precision of matrix work. `auto` is bfloat16 where the hardware has it. Trained weights stay float32."""
    share_prompts: bool = True
    """Compute a prompt once for all its completions, if that is exact for the architecture."""
    context: int | None = Field(None, ge=2)
    """The most tokens in a prompt and its completion together. By default, the model's own limit."""
    chat: bool = True
    """Put prompts in the model's chat template, if it has one."""
    chat_options: dict[str, bool | int | str] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""


class ModelSettings(InferenceSettings):
    """What it takes to train one."""

    lora: Lora | None = Lora()
    """`false` trains every weight."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass, trading time for memory."""
