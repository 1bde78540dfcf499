"""Hydra's errors, put in a few lines that name the key and the nearest valid one."""

import re
from collections.abc import Sequence
from pathlib import Path

from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from runner.config.validation import CALLED_HERE, no_header, unknown_key
from runner.errors import UserError, suggest


def explained(error: Exception, folders: Sequence[Path]) -> UserError | None:
    """None for an error that did not come from composing the config."""
    if isinstance(error, YAMLError):
        return UserError(f"A config is not valid YAML: {error}")
    if not isinstance(error, HydraException):
        return None
    text, cause = str(error).partition("Config search path")[0].strip(), error.__cause__
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return UserError(f"{group}={name} is not an option. {suggest(name, error.options)}")
    if headless := re.search(r"Could not override '\w+@(experiment|debug)\.", text):
        return no_header(headless[1])
    overridden = re.match(r"Could not override '([^']+)'", text)
    if overridden and isinstance(cause, OmegaConfBaseException) and cause.parent_node is not None:
        key = str(cause.full_key)
        if key in CALLED_HERE:
            return unknown_key(key, [])
        parent, dot, _ = key.rpartition(".")
        groups = [] if parent else [p.name for f in folders for p in f.iterdir() if p.is_dir()]
        valid = [f"{parent}{dot}{name}" for name in (*cause.parent_node, *groups)]
        hint = f"To add a key that the config lacks, write +{overridden[1]}=..."
        return UserError(f"{unknown_key(key, valid)}\n{hint}")
    return UserError(text if cause is None else f"{text}\n{str(cause).splitlines()[0]}")
