"""The `sampling` table of a recipe."""

from pydantic import Field

from etude.core.settings import Settings


class Decoding(Settings):
    """How tokens are drawn. Nothing else shapes sampling: a checkpoint's own generation defaults are ignored."""

    max_tokens: int = Field(256, ge=1)
    """The longest completion, its stop token included."""
    temperature: float = Field(1.0, ge=0)
    """0 is greedy."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Draw from the likeliest tokens that hold this much probability."""
    top_k: int = Field(0, ge=0)
    """Draw from this many of the likeliest tokens; 0 is all."""
