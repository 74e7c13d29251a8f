"""The block_grpo schedule: the model's first token names the block size."""

from pydantic import Field

from etude.blocks.planner import Choice, Occasion, Planner
from etude.blocks.schedule import Schedule, Sizes
from etude.core.blocks import BlockPlan, Label, Lexicon
from etude.core.errors import EtudeError
from etude.core.records import Rollout, Tokens


class BlockGrpo(Schedule):
    """The first token names the size. Training forces each in turn, and evaluation takes the likeliest.

    Built from Block-R1's description of it.
    """

    name: str = "block_grpo"
    sizes: Sizes = (1, 4, 8, 16, 32, 64)
    size: int = Field(8, ge=1)
    """The candidate nearest to this is taken when the size tokens' logits are not finite."""
    instruction: str | None = "Open your reply with the size of the blocks that you will write it in: {legend}."
    """Follows the prompt."""

    def build(self, model: Lexicon, seed: int) -> Planner:
        return _Labelled(model, self)

    @property
    def only_sets_sizes(self) -> bool:
        return False


class _Labelled(Planner):
    def __init__(self, model: Lexicon, settings: BlockGrpo) -> None:
        super().__init__(model)
        sizes = settings.sizes
        for names in (sizes, range(1, len(sizes) + 1)):
            tokens = [token for name in names if (token := model.token(str(name))) is not None]
            if len(tokens) == len(sizes):
                break
        else:
            raise EtudeError(
                f"block_grpo needs a token for each size, and this model has none for some of the sizes, nor for all "
                f"of the numbers 1 to {len(sizes)}. Give fewer in blocks.sizes."
            )
        self._labels = tuple(map(Label, tokens, sizes))
        self._fallback = min(sizes, key=lambda size: abs(size - settings.size))
        legend = map(str, sizes) if names == sizes else map("{} for {}".format, names, sizes)
        self.instruction = settings.instruction and settings.instruction.replace("{legend}", ", ".join(legend))

    def plan(self, occasion: Occasion) -> list[Choice]:
        if occasion.draw is None:
            return [Choice(BlockPlan(self._fallback, labels=self._labels))] * occasion.count
        forced = (self._labels[turn] for turn in occasion.rotation(len(self._labels)))
        return [Choice(BlockPlan(label.size, labels=(label,))) for label in forced]

    def answer(self, tokens: Tokens) -> tuple[str, Tokens]:
        return super().answer(tokens[1:])

    def shape(self, rollout: Rollout) -> None:
        for segment in rollout.segments:
            segment.sampled, segment.logprobs = [False, *segment.sampled[1:]], [0.0, *segment.logprobs[1:]]
