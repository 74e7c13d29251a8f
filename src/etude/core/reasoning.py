"""The tags between which models reason before they reply."""

import re

TAGS = {
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",  # Seed-OSS
    "[THINK]": "[/THINK]",  # Mistral
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command A
    "<|channel|>analysis": "<|channel|>final<|message|>",  # gpt-oss
    "<|channel>thought": "<channel|>",  # Gemma 4
}
START = re.compile("|".join(map(re.escape, TAGS)))
END = re.compile("|".join(map(re.escape, TAGS.values())))


def unclosed(text: str) -> str:
    """The reasoning that is still open at the end of `text`, from its opening tag on. Empty if there is none."""
    last = END.split(text)[-1]
    start = START.search(last)
    return last[start.start() :] if start else ""
