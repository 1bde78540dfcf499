"""Keeping passwords, tokens and keys out of the log and out of MLflow."""

import re
from typing import Any

MASK = "***"

# `pad_token`, `max_tokens` and `sort_key` are ordinary settings, so a word alone is not enough.
SECRET_NAME = re.compile(
    r"(^|[._/-])("
    r"pass(word|wd|phrase)?|pwd|secrets?|credentials?|auth(orization)?|bearer|sig(nature)?"
    r"|(?<!pad_)(?<!unk_)(?<!eos_)(?<!bos_)(?<!cls_)(?<!sep_)(?<!mask_)(?<!end_)(?<!start_)token"
    r"|(api|access|secret|private|account|license|encryption|auth|wandb|openai|aws|ssh)[_-]?key"
    r"(_id)?|connection_string"
    r")$|[a-z](password|secret|apikey)$|(api|access|auth)token$",
    re.IGNORECASE,
)
URI_USER = re.compile(r"(?<=://)(?:([^/\s:@]*):)?(\S+)(?=@[^@\s]*(?:\s|$))")
ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]+)=([^\s&;'\"]+)")

_known: set[str] = set()


def is_secret(key: str) -> bool:
    return bool(SECRET_NAME.search(key))


def remember(secret: Any) -> None:
    """Have `masked` hide this value wherever it turns up, as in an error's message."""
    if len(str(secret)) >= 6:  # A shorter one would blot out ordinary words and numbers.
        _known.add(str(secret))


def masked(text: str) -> str:
    """The text without remembered secrets, URIs' credentials and `password=...` values."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    text = URI_USER.sub(_without_credentials, text)
    return ASSIGNMENT.sub(lambda m: f"{m[1]}={MASK}" if is_secret(m[1]) else _masked_tail(m), text)


def _masked_tail(assignment: re.Match[str]) -> str:
    """An assignment's value may hold another, as in `uri=https://host?token=...`."""
    return f"{assignment[1]}={masked(assignment[2])}"


def _without_credentials(match: re.Match[str]) -> str:
    user, rest = match.groups()
    if user is not None:
        return f"{user}:{MASK}"
    return rest if "/" in rest else MASK  # With a slash, the @ belongs to the path.
