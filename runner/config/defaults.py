"""Telling Hydra the engine's defaults, where configs are, and the runner's resolvers."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from runner.batching.settings import Batching
from runner.config.keys import SHIPPED
from runner.engine.settings import Checkpoints, EvaluatorSettings, Tracking, TrainerSettings
from runner.errors import UserError

SETTINGS = {
    "trainer": TrainerSettings,
    "batching": Batching,
    "checkpoints": Checkpoints,
    "tracking": Tracking,
}
TRAINER, EVALUATOR = "runner.Trainer", "runner.Evaluator"


def defaults_of(settings: Any) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(settings)}


def evaluator_defaults() -> dict[str, Any]:
    return {"_target_": EVALUATOR} | defaults_of(EvaluatorSettings)


def config_folders(config_dir: str | None, overrides: Sequence[str] = ()) -> list[Path]:
    """The user's folders come first, so that a config with a shipped one's name is the one used."""
    given = [Path(config_dir).resolve()] if config_dir else []
    here = [Path("conf").resolve()] if Path("conf").is_dir() else []
    listed = " ".join(each for each in overrides if each.startswith("hydra.searchpath="))
    here += [Path(path).resolve() for path in re.findall(r"file://([^,'\"\]]+)", listed)]
    for folder in given:
        if not folder.is_dir():
            raise UserError(f"--config-dir {config_dir} is not a folder.")
    folders = [folder for folder in dict.fromkeys(given + here) if folder != SHIPPED.resolve()]
    for folder in folders:
        # In a checkout of the runner itself, that file is the runner's own.
        if (folder / "config.yaml").exists() and not (folder / "options/ui.yaml").exists():
            raise UserError(
                f"{folder / 'config.yaml'} would hide the runner's own. Move it to "
                f"{folder / 'experiment/NAME.yaml'}, begin it with `# @package _global_`, and run "
                "with experiment=NAME."
            )
    return [*folders, SHIPPED]


def register(folders: Sequence[Path]) -> None:
    settings = {key: defaults_of(kind) for key, kind in SETTINGS.items()}
    settings["trainer"] = {"_target_": TRAINER} | settings["trainer"]
    store = ConfigStore.instance()
    store.store("settings", settings | {"evaluator": {"val": evaluator_defaults()}})
    store.store("evaluator", evaluator_defaults(), group="settings")
    register_resolvers()

    class Folders(SearchPathPlugin):
        def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
            for folder in folders:
                search_path.append("runner", f"file://{folder}")

    Plugins.instance().register(Folders)


def register_resolvers() -> None:
    # A reference stays as it is written until the graph has built its object.
    OmegaConf.register_new_resolver("ref", lambda path: f"${{ref:{path}}}", replace=True)
