"""A run's saved config: writing it, and reading it from any folder."""

import os
import re
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from runner.config.defaults import register_resolvers
from runner.config.keys import as_yaml, leaves, looks_like_path, plain, rewritten
from runner.config.public import holds_secret
from runner.errors import UserError
from runner.store.files import replacing
from runner.store.folder import RunFolder

# These give another value in another command, so their first value is the one saved.
MOMENTARY = re.compile(r"\$\{(now|hydra):")


def save_config(folder: RunFolder, config: DictConfig) -> None:
    """Save it as written, so that `${oc.env:...}` and `${ref:...}` stay references."""
    written = plain(config, resolve=False)
    resolved = dict(leaves(plain(config, resolve=True))) if MOMENTARY.search(str(written)) else {}

    def fixed(key: str, value: Any) -> Any:
        return resolved.get(key, value) if MOMENTARY.search(str(value)) else value

    content = rewritten(written, fixed)
    with replacing(folder.config_path) as draft:
        draft.touch(0o600 if any(holds_secret(*leaf) for leaf in leaves(content)) else 0o666)
        draft.write_text(as_yaml(content), encoding="utf-8")
    here = Path.cwd()
    # Relative while the run lies inside the project, so that the two can move together.
    inside = folder.path.is_relative_to(here)
    folder.describe(origin=os.path.relpath(here, folder.path) if inside else str(here))


def origin_of(folder: RunFolder) -> Path:
    """Where the run's command was typed: its modules and its relative paths are there."""
    return Path(os.path.normpath(folder.path / folder.description().get("origin", Path.cwd())))


def load_config(folder: RunFolder) -> dict[str, Any]:
    """The saved config, with its relative paths made to work from the current folder."""
    register_resolvers()
    origin = origin_of(folder)
    if not folder.config_path.exists():
        raise UserError(f"{folder.path} has no config.yaml, so its objects cannot be built again.")

    def relocated(key: str, value: Any) -> Any:
        moved = origin != Path.cwd() and looks_like_path(key, value)
        return str(origin / value) if moved and os.path.exists(origin / value) else value  # noqa: PTH110

    return rewritten(OmegaConf.to_container(OmegaConf.load(folder.config_path)), relocated)
