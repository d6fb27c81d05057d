"""Sorting, normalization and matching of class names and file names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

NORMAL_CLASS_NAMES = ("good", "normal", "ok")
"""A sole training class with one of these names gives an anomaly model."""

_DIGITS = re.compile(r"[0-9]+")


def get_natural_sort_key(name: str) -> str:
    """Return a case-insensitive key that sorts `2` before `10`."""
    zero_padded = _DIGITS.sub(lambda digits: digits[0].zfill(20), name.casefold())
    return f"{zero_padded}\0{name}"


def normalize_name(name: str) -> str:
    """Apply Unicode NFC and collapse whitespace."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def casefold_name(name: str) -> str:
    return normalize_name(name).casefold()


def is_normal_class(class_name: str) -> bool:
    """Whether anomaly detection treats this class as the one without defects."""
    return casefold_name(class_name) in NORMAL_CLASS_NAMES


def build_name_lookup(*name_lists: Sequence[str]) -> Callable[[str], int | None]:
    """Return a function from a name to its index in any of `name_lists`; earlier lists win.

    A case-insensitive match is accepted only if it is unambiguous.
    """
    exact_indices: dict[str, int] = {}
    casefolded_indices: dict[str, int | None] = {}
    for names in reversed(name_lists):
        counts = Counter(map(casefold_name, names))
        for index, name in enumerate(names):
            key = casefold_name(name)
            exact_indices[normalize_name(name)] = index
            casefolded_indices[key] = index if counts[key] == 1 else None

    @cache
    def find_index(name: str) -> int | None:
        return exact_indices.get(normalize_name(name), casefolded_indices.get(casefold_name(name)))

    return find_index


def make_names_unique(names: Sequence[str], tags: Sequence[str]) -> tuple[str, ...]:
    """Append the corresponding tag to each name that occurs more than once."""
    counts = Counter(names)
    pairs = zip(names, tags, strict=True)
    return tuple(name if counts[name] == 1 else f"{name} ({tag})" for name, tag in pairs)
