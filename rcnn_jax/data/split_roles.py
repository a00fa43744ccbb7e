"""Inference of a split's role (training, validation or test) from its name, in all formats."""

import re
from typing import Literal

type Role = Literal["train", "validation", "test"]

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NOUN = "(?: ?(?:set|data|dataset|images|split))?"
_PHRASES: dict[Role, str] = {
    "train": "train(?:ing)?(?: ?val(?:id|idation)?(?:no)?)?|minitrain|valminusminival",
    "validation": "val(?:id|idate|idation)?|minival|dev|eval(?:uation)?",
    "test": "test(?:s|ing)?(?: ?(?:dev|challenge))?|minitest|valtest|h[eo]ld ?out|unseen",
}
_NEGATED_WORD = re.compile(r"\b(?:no|not|without|minus|except) \w+")
_ROLE_PHRASE = re.compile(
    "|".join(rf"\b(?P<{role}>(?:{phrase}){_NOUN})\b" for role, phrase in _PHRASES.items())
)


def get_split_role(name: str) -> Role | None:
    """Return the role of the last word of ``name`` that has one, ignoring case.

    Words end at digits, punctuation and capitals. ``trainval`` and ``train_without_val`` are
    training splits.
    """
    words = " ".join(_WORD.findall(name)).lower()
    matches = [*_ROLE_PHRASE.finditer(_NEGATED_WORD.sub("", words))]
    matches = matches or [*_ROLE_PHRASE.finditer(words)]
    return next(role for role in _PHRASES if matches[-1][role]) if matches else None


def is_plain_role_name(name: str) -> bool:
    """Return whether ``name`` is only a role's word, as ``Train`` is and ``train2k`` is not."""
    return bool(_ROLE_PHRASE.fullmatch(name.lower())) and not includes_validation(name)


def includes_validation(name: str) -> bool:
    """Return whether ``name`` denotes a union of training and validation images."""
    return get_split_role(name) == "train" and bool(
        re.search("train(ing)?.?val|valminus", name.lower())
    )
