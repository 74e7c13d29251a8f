"""The chat templates that TRL ships, each on a tokenizer of bytes that has the template's control tokens."""

import functools
import importlib.util
import re
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from etude.models.renderer import TokenizerRenderer
from etude.models.settings import InferenceSettings

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))

_SPECIAL = re.compile(
    r"<[|\uff5c][\w\u2581\"]+[|\uff5c]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z]{2}[A-Z_]+]|</assistant>"
)
_DECLARED = {
    "gemma4": "<|tool_response>",
    "diffusion_gemma": "<|tool_response>",
    "inkling": "<|content_model_end_sampling|>",
}
"""Stops that the models' configurations declare and their templates do not show. All others must be found."""


def source(name):
    return (FOLDER / f"{name}.jinja").read_text()


def tokenizer(template, special=(), eos="</s>", **more):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: place for place, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted({*_SPECIAL.findall(template), *special}))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, bos_token="<s>", eos_token=eos, **more
    )


def renderer(made, stops=(), **settings):
    return TokenizerRenderer(
        made, InferenceSettings(name="bytes", **settings), made.convert_tokens_to_ids([*stops]), None
    )


@functools.lru_cache(1)
def model(name):
    made = tokenizer(source(name))
    stops = [stop for family, stop in _DECLARED.items() if name.startswith(family) and stop in made.get_vocab()]
    return made, renderer(made, stops)
