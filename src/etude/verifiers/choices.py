"""The rule for multiple choice: one label, alone or after "answer is", with or without its option's text."""

import re
from collections.abc import Mapping

from etude.verifiers.answers import MAX_ANSWER, answer_block, conclusion, find_answer, last_box, unmarked_reply
from etude.verifiers.notation import plain

_STATEMENT = re.compile(r"\b(?:answer|choice|option)(?:[* ]*+:|\s++(?:is|would be|must be)\b[* ]*+:?)", re.IGNORECASE)
_NEXT_STATEMENT = re.compile(r"\b(?:the|final|correct)\W*+$", re.IGNORECASE)
_SENTENCE_END = re.compile(r"[.!] |\n")
_LABEL = re.compile(
    r"(?i:(?:option|choice|letter) )?(?P<open>[(\[{\"'] ?)*+(?P<label>\w{1,2})\b"
    r"(?!['\u2019]\w)(?P<close> ?[)\]}\"'.:])*+"
)
_HEDGE = re.compile(r"\?|\W*(?:or|maybe|perhaps|possibly|is (?:not|wrong|incorrect))\b", re.IGNORECASE)
_RIVAL = re.compile(r"\b[A-Z\d]\W{1,9}or\W{1,9}(?:(?:maybe|perhaps|the) ){0,2}(?:answer|boxed)\b")
_REASON = re.compile(r"(?:because|since|is (?:the )?(?:correct|right|best))\b", re.IGNORECASE)


def find_choice(completion: str, options: Mapping[str, str]) -> str | None:
    """The one label of `options` that the completion settles on."""
    block = answer_block(completion)
    text = conclusion(completion) if block is None else block
    if _RIVAL.search(text[-MAX_ANSWER:]):
        return None
    _, *statements = _STATEMENT.split(text)
    # A block holds no drafts, so all that it states must agree.
    stated = set() if block is None else {_read(_NEXT_STATEMENT.sub("", part), options) for part in statements}
    if last_box(statements[-1] if statements else text) is not None or (block is not None and not statements):
        label = _read(find_answer(completion) or "", options)
        return label if stated <= {label, None} else None
    if not statements:
        return _read(unmarked_reply(completion), options, is_stated=False)
    if block is None:
        # Cut off in mid-sentence, "B" may have gone on as "B or C" or "Both".
        is_whole = unmarked_reply(completion) or _SENTENCE_END.search(statements[-1].lstrip())
        return _read_closing(statements[-1], options) if is_whole else None
    return stated.pop() if len(stated) == 1 else None


def _read_closing(text: str, options: Mapping[str, str]) -> str | None:
    """The label that a last statement gives, unless a further sentence takes up the question again."""
    return None if re.search(r"(?i)\b(?:but|wait|however|actually|hmm|let me)\b", text) else _read(text, options)


def _read(answer: str, options: Mapping[str, str], *, is_stated: bool = True) -> str | None:
    text = _bare(answer) if len(answer) <= MAX_ANSWER else ""
    match = _LABEL.match(text)
    label = next((label for label in options if match and label.casefold() == match["label"].casefold()), None)
    if match is None or label is None:
        return None
    rest, own = text[match.end() :].strip(" ,-("), _bare(options[label])
    is_quoted = bool(own) and rest.casefold().startswith(own.casefold())
    if is_quoted:
        rest = rest[len(own) :]
    rest = re.sub(rf"^not [(\[]?(?!{re.escape(label)})[A-Z\d]\b\]?", "", rest)  # "B, not A"
    if not rest.strip(" .!)"):
        return label
    if not is_stated or _HEDGE.match(rest) or _names_another(rest, label, options):
        return None
    # "I cannot tell" and "A plant grows" begin with words, and "2.5" with a number.
    is_marked = (match["open"] or match["close"]) and not re.match(r"\d[.:]\d", text)
    is_word = match["label"] in ("I", "A") or not match["label"].isupper()
    return label if is_marked or is_quoted or not is_word or _REASON.match(rest) else None


def _names_another(text: str, label: str, options: Mapping[str, str]) -> bool:
    """Whether text after a label holds a second one, or is another option's text."""
    others = [other for other in options if other != label]
    if any(text.strip(" .)").casefold() == _bare(options[other]).casefold() for other in others):
        return True
    for other in others:
        # Before a word, "I" and "A" are words themselves.
        word_follows = r"(?! (?!or\b|and\b|is\b)[a-z]|['\u2019])" if other in ("I", "A") else ""
        if re.search(rf"(?<![\w°]){re.escape(other)}\b{word_follows}", text):
            return True
    lower_case = re.search(r"(?:^|\b(?:or|and) )\W*+([a-z])\W*+(?:[a-z]\W*+)?$|^\W*+([a-z]),", text)
    return lower_case is not None and (lower_case[1] or lower_case[2]).upper() in others


def _bare(text: str) -> str:
    return " ".join(plain(text).replace("*", "").replace("_", " ").split())
