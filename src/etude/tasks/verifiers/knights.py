"""The rule for knights and knaves: each person is given exactly one role, and all the roles are right."""

import re
from collections.abc import Sequence

from etude.core.records import Verdict
from etude.tasks.verifiers.answers import find_answer
from etude.tasks.verifiers.notation import plain

_ASIDE = re.compile(r"knights (?:and|&) knaves|(?<=knight)[ ,(]+not a knave|(?<=knave)[ ,(]+not a knight")
_DOUBT = r"or|either|if|unless|maybe|perhaps|possibly|might|could|may|neither|nor|not|never|\w+n['\u2019]t"


def judge(completion: str, names: Sequence[str], knights: Sequence[bool]) -> Verdict:
    """`per_person` is the share of people given their right role and no other."""
    roles = _roles(plain(find_answer(completion) or ""), names)
    right = sum(roles[name.casefold()] == {knight} for name, knight in zip(names, knights, strict=True))
    correct = right == len(names)
    return Verdict(correct, float(correct), {"per_person": right / len(names)})


def _roles(answer: str, names: Sequence[str]) -> dict[str, set[bool | None]]:
    """What each person is called: True for a knight, False for a knave, None for a role that is denied or in doubt.

    A role belongs to the names before it ("Ann and Bo are knights") or, in a list under a heading, to those after it.
    """
    people = "|".join(re.escape(name.casefold()) for name in sorted(names, key=len, reverse=True))
    text = _ASIDE.sub(" ", answer.casefold().replace("*", " ").replace("_", " "))
    words = re.findall(rf"(?<!\w)(?:({people})|(knight|knave)s?|({_DOUBT}))(?!\w)|(,|&|\band\b)", text)
    has_headings = re.match(rf"(?:(?!{people}).)*?\b(?:knight|knave)s?(?: ?\(s\))? *(?::|-|are\b|is\b)", text)
    roles: dict[str, set[bool | None]] = {name.casefold(): set() for name in names}
    subjects: set[str] = set()
    has_role = in_doubt = is_joined = False
    for name, role, doubt, joint in reversed(words) if has_headings else words:
        if name:
            subjects = {*subjects, name} if not has_role and (is_joined or has_headings) else {name}
            has_role = False
        elif role:
            for subject in subjects:
                roles[subject].add(None if in_doubt else role == "knight")
            has_role, in_doubt = True, False
        in_doubt, is_joined = in_doubt or bool(doubt), bool(joint)
    if in_doubt:
        for subject in subjects:
            roles[subject].add(None)
    return roles
