"""The `sampling` table of a recipe."""

from typing import Literal, Self

from pydantic import Field, model_validator

from etude.core.settings import Settings

TRUNCATION_KEYS = ("min_p", "top_k", "top_p")
"""The filters, in the order in which they apply, which is vLLM's."""
COMMON_KEYS = {"max_tokens", "temperature", *TRUNCATION_KEYS}
"""The keys that every model uses. The rest are for diffusion."""
_EDITING = ("llada2.1", "llada2.2")
_ONLY_FOR = {
    "order_temperature": ("dream",),
    "edit_threshold": _EDITING,
    "edit_passes": _EDITING,
    "least_reveals": ("llada2.1",),
}
_THRESHOLDS = {"llada2": 0.95, "llada2.1": 0.95, "llada2.2": 0.95, "fast_dllm_v2": 0.9}


class Decoding(Settings):
    """How tokens are drawn. Nothing else shapes sampling: a checkpoint's own generation defaults are ignored."""

    max_tokens: int = Field(256, ge=1)
    """The longest completion, its stop token included. For a diffusion model, the length of the canvas."""
    temperature: float = Field(1.0, ge=0)
    """0 is greedy."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Draw from the likeliest tokens that hold this much probability."""
    top_k: int = Field(0, ge=0)
    """Draw from this many of the likeliest tokens; 0 is all."""
    min_p: float = Field(0.0, ge=0, lt=1)
    """Draw from the tokens with at least this share of the likeliest one's probability."""

    steps: int | None = Field(None, ge=1)
    """Denoising steps, shared equally among the blocks. By default half of `max_tokens` (DiffusionGemma: 48 each)."""
    sampler: Literal["reference", "dream", "sdar", "llada2", "llada2.1", "llada2.2", "fast_dllm_v2"] = "reference"
    """The denoising procedure: LLaDA's, which serves every masked family, or another vendor's."""
    remasking: Literal["low_confidence", "margin", "entropy", "random", "sequential"] = "low_confidence"
    """Which of a block's masks are revealed first."""
    guidance: float = Field(0.0, ge=0)
    """The strength of classifier-free guidance, which doubles the work."""
    suppress_stop: Literal["postpone", "forbid"] | None = None
    """Reveal stop tokens last in their block, or never draw them."""
    cache: Literal["prefix", "dual"] | None = None
    """Approximate: within a block, a bidirectional model reuses what comes before it (`dual`: and after it)."""
    threshold: float | None = Field(None, gt=0, lt=1)
    """Reveal at once every token likelier than this. LLaDA2's samplers default to 0.95, Fast-dLLM v2's to 0.9."""
    order_temperature: float = Field(0.0, ge=0)
    """Dream's sampler: draw the positions to reveal at this temperature, rather than take the most confident."""
    edit_threshold: float = Field(0.9, ge=0, lt=1)
    """LLaDA2.1's and 2.2's samplers: replace a revealed token by a rival likelier than this."""
    edit_passes: int = Field(16, ge=0)
    """LLaDA2.1's and 2.2's samplers: the most passes that a block gets after its last mask is gone."""
    least_reveals: int = Field(1, ge=1)
    """LLaDA2.1's sampler: the fewest masks that a pass reveals."""

    @property
    def truncates(self) -> bool:
        """Whether some tokens are ruled out before each draw."""
        return self.top_p < 1 or self.top_k > 0 or self.min_p > 0

    def diffusion_keys(self) -> list[str]:
        """The settings in use that mean nothing to an autoregressive model."""
        return [key for key, _ in self if key not in COMMON_KEYS and self.is_changed(key)]

    @property
    def edits(self) -> bool:
        """Whether the sampler may replace a token that it has revealed."""
        return self.sampler in _EDITING

    @property
    def reveal_threshold(self) -> float | None:
        return self.threshold or _THRESHOLDS.get(self.sampler)

    @property
    def step_budget(self) -> int | None:
        """The number of denoising passes, or None where a confidence threshold decides it."""
        if self.sampler in ("llada2.1", "fast_dllm_v2") or (self.sampler == "reference" and self.threshold):
            return None
        return self.steps or max(1, self.max_tokens // 2)

    def paced(self, steps_at: int | None) -> Self:
        """With as many tokens to a pass as `steps` gives a canvas of `steps_at` tokens."""
        if not (steps_at and self.steps):
            return self
        return self.model_copy(update={"steps": max(1, self.steps * self.max_tokens // steps_at)})

    @model_validator(mode="after")
    def _refuse_idle_settings(self) -> Self:
        for key in self.diffusion_keys():
            if key in _ONLY_FOR and self.sampler not in _ONLY_FOR[key]:
                samplers = " or ".join(map(repr, _ONLY_FOR[key]))
                raise ValueError(f"{key} does nothing unless sampler is {samplers}. Remove it.")
        if self.sampler == "llada2.2" and not self.edit_passes:
            raise ValueError("LLaDA2.2's sampler needs a last pass to fill what it has inserted. Raise edit_passes.")
        if self.steps and self.step_budget is None:
            raise ValueError("steps does nothing here, since the threshold alone sets the pace. Set steps=false.")
        if self.threshold and self.sampler == "dream":
            raise ValueError("Dream's sampler has no threshold. Remove it, or use the reference sampler.")
        if self.reveal_threshold and self.remasking != "low_confidence":
            raise ValueError(f"a threshold reveals by probability, so remasking cannot be '{self.remasking}'.")
        if self.order_temperature and self.remasking in ("random", "sequential"):
            raise ValueError(f"order_temperature does nothing when remasking is '{self.remasking}'. Remove it.")
        return self
