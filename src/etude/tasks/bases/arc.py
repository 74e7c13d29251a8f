"""The base of the two halves of ARC, science questions from school exams (Clark et al. 2018)."""

from typing import ClassVar

from etude.core.cells import structured
from etude.core.records import Row, Split
from etude.tasks.bases.choice import ChoiceTask
from etude.tasks.dataset import Hub


class ArcTask(ChoiceTask):
    columns: ClassVar[tuple[str, ...]] = ("question", "choices", "answerKey")
    config: ClassVar[str]

    def default_source(self, split: Split) -> Hub:
        return Hub("allenai/ai2_arc", self.config, split)

    def options(self, row: Row) -> dict[str, str]:
        match structured(row["choices"]):
            case {"label": [*labels], "text": [*texts]} if len(set(labels)) == len(labels) == len(texts):
                return dict(zip(map(str, labels), map(str, texts), strict=True))
        raise ValueError("'choices' must hold the lists 'label' and 'text', with a different label for each text.")

    def key(self, row: Row) -> str:
        return str(row["answerKey"]).strip()
