"""Opens a model's tokenizer without the vendor's own class."""

from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase, Qwen2Tokenizer

from etude.core.errors import EtudeError
from etude.models.diffusion.families import is_diffusion
from etude.models.source import read_json, reading, split_revision


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    repository, revision = split_revision(name)
    with reading(name):
        tokenizer: Any
        if read_json(name, "tokenizer_config.json").get("tokenizer_class") == "DreamTokenizer":
            # Dream's class is a copy of it.
            tokenizer = Qwen2Tokenizer.from_pretrained(repository, revision=revision or "main")
        else:
            # A blank configuration keeps transformers from looking for the model's own class.
            config = PreTrainedConfig() if is_diffusion(read_json(name, "config.json")) else None
            tokenizer = AutoTokenizer.from_pretrained(
                repository, revision=revision, config=config, trust_remote_code=False
            )
        if not isinstance(tokenizer, PreTrainedTokenizerBase) or not tokenizer.encode("1 a", add_special_tokens=False):
            raise EtudeError("it has no tokenizer files. Save its tokenizer beside it.")
        return tokenizer
