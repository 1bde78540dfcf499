"""Running Hydra on the command line, with an existing run's saved config as the base."""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.utils import _run_hydra, get_args_parser
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from runner.cli import completion
from runner.cli.explanations import explained
from runner.cli.help import help_text
from runner.cli.overrides import Typed, is_group
from runner.config.defaults import SETTINGS, config_folders, defaults_of, register
from runner.config.keys import REPLACED_GROUPS, SHIPPED, leaves
from runner.config.saved import load_config, origin_of
from runner.errors import UserError
from runner.store.folder import RunFolder
from runner.sweeps.invocation import Invocation


def run_composed(task: Callable[[Any], None]) -> None:
    _allow_hydra_on_python_3_14()
    parser = get_args_parser()
    args = parser.parse_intermixed_args()
    if args.help:
        print(help_text(config_folders(args.config_dir, args.overrides)))
        return
    if args.shell_completion and args.overrides == ["install=bash"]:
        print(completion.SCRIPT)
        return
    if not args.shell_completion and _prepare_multirun(args):
        from runner.cli.multirun import repeat

        repeat(args, config_folders(args.config_dir, args.overrides), lambda: run_composed(task))
        return
    folders = config_folders(args.config_dir, args.overrides)
    primary, overrides = args.config_name or "config", args.overrides
    asked: list[str] = []
    if not args.shell_completion:
        typed = [Typed.parse(text).quoted(args.multirun) for text in overrides]
        asked = [str(each) for each in typed]
        if args.multirun:
            from runner.cli.multirun import first_options

            typed = first_options(typed, folders) + typed
        primary, typed = _based_on_run(primary, typed, folders, args.multirun)
        overrides = [str(each) for each in typed]
    register(folders)
    args.config_name, args.overrides = primary, overrides
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors and does not print them.
    version.setbase("1.3")
    failures: list[Exception] = []

    def guarded(config: Any) -> None:
        """Hydra would print the overrides of a command that raises, secrets and all."""
        try:
            task(config)
        except Exception as error:
            failures.append(error)

    def completed(own: list[str]) -> list[str]:
        typed = _based_on_run(primary, [Typed.parse(text) for text in own], folders, True)[1]
        return [str(each) for each in typed]

    config_dir = args.config_dir and str(Path(args.config_dir).resolve())
    try:
        # `hydra.main` does only this, but on `sys.argv`, which is to stay as it was typed.
        _run_hydra(args, parser, Invocation(guarded, asked, completed, config_dir), None, primary)
    except Exception as error:
        if explanation := explained(error, folders):
            raise explanation from None
        raise
    if failures:
        raise failures[0]


def _prepare_multirun(args: argparse.Namespace) -> bool:
    """A search or a sweep's folder implies -m. Gives whether -m repeats another command."""
    if args.hydra_help or args.cfg or args.info:
        return False
    typed = {each.key: each for each in map(Typed.parse, args.overrides)}
    command = typed["command"].value if "command" in typed else "train"
    folder = (
        RunFolder(run) if (run := "run" in typed and typed["run"].quoted(False).text()) else None
    )
    is_sweep = folder and folder.is_run() and folder.description().get("kind") == "sweep"
    if command == "train":
        args.multirun |= "search" in typed and typed["search"].value not in (None, "null")
        if folder and is_sweep:
            from runner.cli.multirun import continue_sweep

            continue_sweep(args, folder)
        return False
    if command in ("sync", "ui", "init"):  # These serve a whole sweep as they are.
        args.multirun = False
    elif is_sweep and not args.multirun:
        raise UserError(f"{run} holds a sweep. Give run= one of its trials, or add -m for all.")
    return bool(args.multirun)


def _based_on_run(
    primary: str, typed: list[Typed], folders: list[Path], sweeping: bool
) -> tuple[str, list[Typed]]:
    """The name of the primary config, and the overrides that then apply to it."""
    base: Any = OmegaConf.to_container(OmegaConf.load(SHIPPED / "config.yaml"))
    slots = {next(iter(entry)) for entry in base["defaults"] if isinstance(entry, dict)}
    typed = [replace(t, prefix="") if t.key in slots and t.prefix != "~" else t for t in typed]
    run = next((each.text() for each in reversed(typed) if each.key == "run"), None)
    if sweeping or run is None or not (folder := RunFolder(run)).is_run():
        return primary, typed + _unused_defaults(typed, folders)
    if not folder.config_path.exists():
        return primary, typed
    sys.path.append(str(origin_of(folder)))
    saved = load_config(folder)
    for each in typed:
        if each.key in REPLACED_GROUPS:
            saved.pop(each.key, None)
    ConfigStore.instance().store("saved_run", _primary_from(saved, base, typed, folders))
    return "saved_run", [
        _repeatable(each, folders) for each in typed if not _drops_group(each, slots)
    ]


def _primary_from(
    saved: dict[str, Any], base: dict[str, Any], typed: list[Typed], folders: list[Path]
) -> Any:
    """The saved config in place of the defaults, followed by an empty slot for each group."""
    kept = [
        e for e in base["defaults"] if isinstance(e, str) and e.startswith(("options/", "_self_"))
    ]
    slots = [
        entry if next(iter(entry)).startswith("override") else dict.fromkeys(entry)
        for entry in base["defaults"]
        if isinstance(entry, dict)
    ]
    # A setting that is newer than the run has its default.
    newer = {key: defaults_of(kind) for key, kind in SETTINGS.items()}
    merged = {key: node | saved.get(key, {}) for key, node in newer.items()}
    config = OmegaConf.create(base | saved | merged | {"defaults": kept + slots})
    for each in typed:  # Hydra cannot delete what the first command has deleted already.
        absent = OmegaConf.select(config, each.key, throw_on_resolution_failure=False) is None
        if each.prefix == "~" and absent and not is_group(each.key, folders):
            OmegaConf.update(config, each.key, "deleted", force_add=True)
    return config


def _repeatable(typed: Typed, folders: list[Path]) -> Typed:
    """What the first command added is there now, and what it deleted has no value to match."""
    if is_group(typed.key, folders):
        return typed
    if typed.prefix == "~":
        return replace(typed, value=None)
    return replace(typed, prefix="++") if typed.prefix else typed


def _drops_group(typed: Typed, slots: set[str]) -> bool:
    return typed.prefix == "~" and typed.key in slots


def _unused_defaults(typed: list[Typed], folders: list[Path]) -> list[Typed]:
    """Drop the default of each group whose `_target_` the experiment file writes out itself.

    Otherwise the default model's keys would be merged into the user's own model.
    """
    name = next((each.value for each in typed if each.key == "experiment"), None)
    files = [
        file for folder in folders[:-1] if (file := folder / f"experiment/{name}.yaml").is_file()
    ]
    overlay: Any = OmegaConf.to_container(OmegaConf.load(files[0])) if files else {}
    targets = {key.removesuffix("._target_") for key, _ in leaves(overlay)}
    chosen = {each.key for each in typed}
    return [
        Typed("~", group, None)
        for group in REPLACED_GROUPS
        if group in targets - chosen and f"/{group}" not in str(overlay.get("defaults"))
    ]


def _allow_hydra_on_python_3_14() -> None:
    """From 3.14 on, argparse refuses the lazy object that Hydra 1.3 gives as one flag's help."""
    if sys.version_info >= (3, 14):
        argparse.ArgumentParser._check_help = lambda self, action: None
