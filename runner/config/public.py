"""The config and the circumstances of a run, as MLflow and the log may show them."""

import functools
import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from runner.config.keys import as_yaml, leaves, plain, rewritten
from runner.store.secrets import MASK, is_secret, masked, remember

VARIABLE = re.compile(r"\$\{oc\.env:\s*(\w+)")
# `key` alone may name a column, so there the value has to look like a credential too.
KEY, CREDENTIAL = re.compile(r"(^|[._])key$", re.I), re.compile(r"(?=.*[\d-])\S{12,}")


def holds_secret(key: str, value: Any, written: Any = "") -> bool:
    """By the key's name, or that of an environment variable in the value as it was `written`."""
    if value is None or isinstance(value, bool | float) or value in ("", [], {}):
        return False
    names = [*key.split("."), *VARIABLE.findall(str(written))]
    keyed = any(map(KEY.search, names)) and CREDENTIAL.fullmatch(str(value))
    return (
        bool(keyed) or any(is_secret(n, value) for n in names) or masked(str(value)) != str(value)
    )


def remember_secrets(config: DictConfig, values: dict[str, Any]) -> None:
    written = dict(leaves(plain(config, resolve=False)))
    for key, value in leaves(values):
        if masked(str(value)) == str(value) and holds_secret(key, value):
            for secret in value if isinstance(value, list) else [value]:
                remember(secret)
        for name in VARIABLE.findall(str(written.get(key))):
            if holds_secret(name, os.environ.get(name)):
                remember(os.environ[name])


def public_config(config: DictConfig) -> dict[str, Any]:
    """Resolved, except that secrets are masked and environment variables stay references."""

    def hidden(key: str, value: Any) -> Any:
        if VARIABLE.search(str(value)):
            return masked(value).replace("${", r"\${")
        if isinstance(value, str) and masked(value) != value:
            return masked(value)
        return MASK if holds_secret(key, value) else value

    written = OmegaConf.to_container(config)
    public = rewritten(written, hidden)
    return plain(config if public == written else OmegaConf.create(public), resolve=True)


def provenance(config: DictConfig) -> dict[str, Any]:
    """The fields of a run's description that MLflow shows."""
    shown = public_config(config)
    command = ["python", "-m", "runner", *(masked(word) for word in sys.argv[1:])]
    tags = {"command": shlex.join(command), "host": platform.node()} | _git()
    return {
        "params": dict(leaves(shown)),
        "config": as_yaml(shown),
        "tags": tags,
        "packages": {"python": platform.python_version()} | _packages(),
    }


@functools.cache  # A sweep's trials inherit the answer.
def _git() -> dict[str, str]:
    status = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        lines = subprocess.run(
            status, capture_output=True, timeout=5, check=True
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return {}
    commit, dirty = lines[0].split()[-1].decode(), any(not line.startswith(b"#") for line in lines)
    return {} if commit == "(initial)" else {"git.commit": commit, "git.dirty": str(dirty).lower()}


@functools.cache
def _packages() -> dict[str, str]:
    """From the folders' names: reading each package's metadata takes a fifth of a second."""
    folders = (info for entry in reversed(sys.path) for info in Path(entry).glob("*.dist-info"))
    return dict(sorted(info.stem.partition("-")[::2] for info in folders))
