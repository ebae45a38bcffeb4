"""Checks an alias, which is the name that a user gives to an endpoint."""

import re
import unicodedata

from bridge.protocol.rules import MAX_ALIAS

_control = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]").search
_surrogate = re.compile(r"[\ud800-\udfff]").search
# Characters that draw nothing, although Unicode calls them neither spaces nor format characters:
# the rest of its default ignorable code points, such as Hangul fillers, and the empty Braille cell.
_draws_nothing = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2065\u2800\u3164\ufe00-\ufe0f\uffa0"
    r"\ufff0-\ufff8\U000e0000-\U000e0fff]"
).match


class BadAlias(ValueError):
    """The text names the broken rule, and never quotes the alias."""


def clean_alias(alias: object) -> str | None:
    """Return the alias to store, or None for a blank one. Raises `BadAlias`."""
    if alias is None:
        return None
    if not isinstance(alias, str):
        raise BadAlias("alias must be a string or null")
    alias = alias.strip()
    # Invisible characters beside visible ones stay, since emoji and many scripts need them.
    if all(map(_is_invisible, alias)):
        return None
    if _control(alias):
        raise BadAlias("alias must not contain control characters, such as a tab or a line break")
    if _surrogate(alias):
        raise BadAlias("alias must not contain a lone surrogate, which is half of a character")
    if len(alias) > MAX_ALIAS:
        raise BadAlias(f"alias must have at most {MAX_ALIAS} characters")
    return alias


def _is_invisible(character: str) -> bool:
    is_format = unicodedata.category(character) == "Cf"
    return character.isspace() or is_format or _draws_nothing(character) is not None
