"""Gathering all that a trained model needs elsewhere, and no data and no secret.

data/run/    config.yaml, fitted.pt and checkpoint/
code/        the runner, the user's modules, and the files that were included
"""

import dataclasses
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig

from runner.config.keys import PACKAGE, leaves, looks_like_path, plain, rewritten
from runner.config.new_data import NewData
from runner.config.public import VARIABLE, holds_secret
from runner.config.rebuilt import Rebuilt
from runner.config.targets import EXTRAS
from runner.engine.prediction import require_predict
from runner.errors import UserError
from runner.export.code import imports_in, own_modules, requirements
from runner.export.serving import CHECKPOINT, CODE, ENVIRONMENT
from runner.store.folder import RunFolder
from runner.store.trained import Trained, write_trained
from runner.terminal import log

FOR_TRAINING = ("optimizer", "scheduler", "callbacks", "checkpoints", "tracking", "init")
LEFT_OUT = "not-exported/"
SHORTEST_SOUGHT_SECRET = 6


def serving_config(values: dict[str, Any]) -> dict[str, Any]:
    """The config for one process, less what only training uses."""
    referred = str(values)
    kept = {k: v for k, v in values.items() if k not in FOR_TRAINING or f"ref:{k}" in referred}
    alone = {"processes": 1, "compile": False, "deterministic": False, "update": None}
    dataset = values.get("dataset") or {}
    if str(dataset.get("_target_")).startswith("runner."):
        # A split that is an object, such as a Hugging Face dataset, would be read on loading.
        splits = (name for name in ("train", "val", "test") if isinstance(dataset.get(name), dict))
        kept["dataset"] = dataset | {name: f"{LEFT_OUT}{name}" for name in splits}
    return kept | {
        "trainer": values["trainer"] | alone,
        "batching": values["batching"] | {"workers": 0, "sampler": None},
    }


class Bundle:
    """Builds the model once, which shows that the weights fit and which modules it imports."""

    def __init__(self, objects: Rebuilt, trained: Trained, config: DictConfig, root: Path) -> None:
        self.objects, self.trained = objects, trained
        self._written = dict(leaves(plain(config, resolve=False)))
        self._secrets: dict[str, str] = {}
        before = set(sys.modules)
        self._new_data = NewData(objects, "encode")
        require_predict(objects.learner.task)
        objects.load(trained)
        self._warn_of_held_dataset()
        self._targets = [str(v) for k, v in leaves(objects.values) if k.endswith("._target_")]
        self._modules = own_modules([*self._targets, *(sys.modules.keys() - before)])
        named = config.export.include or []
        included = [named] if isinstance(named, str) else list(named)
        self._included = _places([*map(str, included), *self._pretrained_folders()], root)

    def write(self, data: Path, code: Path) -> None:
        """Fill two new folders."""
        objects, folder = self.objects, RunFolder(data)
        weights = objects.learner.weights()
        carried = objects.own_part_of(self.trained.carried)
        task_state = None if "task" in objects.replaced else self.trained.task_state
        own = dataclasses.replace(
            self.trained, weights=weights, carried=carried, task_state=task_state
        )
        write_trained(data / CHECKPOINT, own)
        fitted = objects.graph.fitted
        if not self._new_data.offers("encode"):
            fitted.outline = self._new_data.outline
        elif fitted.outline:
            fitted.outline["offers"] = ["encode"]  # It may have been written since training.
        fitted.write(folder)
        config = rewritten(objects.values, self._portable)
        folder.config_path.write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
        unneeded = shutil.ignore_patterns(".*", "__pycache__")
        shutil.copytree(PACKAGE, code / "runner", ignore=unneeded)
        for place, source in (self._included | self._modules).items():
            (code / place).parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                shutil.copytree(source, code / place, ignore=unneeded, dirs_exist_ok=True)
            else:
                shutil.copyfile(source, code / place)
        self._refuse_secrets([folder.config_path, folder.fitted_path, *self._modules.values()])

    def requirements(self) -> list[str]:
        loaded = (
            vars(m).get("__file__") for n, m in sys.modules.items() if n.startswith("runner.")
        )
        runners = {Path(file).relative_to(PACKAGE.parent): Path(file) for file in loaded if file}
        files = (runners | self._modules).items()
        imported = [name for place, file in files for name in imports_in(file, place)]
        return requirements([*imported, *self._targets, *(EXTRAS.keys() & sys.modules.keys())])

    def _warn_of_held_dataset(self) -> None:
        """Loading is tried before the export ends, but what `predict` will ask for cannot be."""
        for key in () if self._new_data.offers("encode") else ("model", "task"):
            node = self.objects.values[key]
            if "${ref:dataset}" in str(node) and not str(node.get("_target_")).startswith(
                "runner."
            ):
                log.warning(
                    "The %s is given the whole dataset. If it reads from it while predicting, the "
                    "exported model will need the data. Give it only what it needs, as in "
                    "${ref:dataset.label_names}.",
                    key,
                )

    def _pretrained_folders(self) -> list[str]:
        """Hugging Face's own, which a model's or a tokenizer's builder reads."""
        values = (v for _, value in leaves(self.objects.values) for v in _each(value))
        texts = (value for value in values if isinstance(value, str) and value)
        marks = ("config.json", "tokenizer.json")
        is_loaded = "transformers" in sys.modules or "pretrained" in str(self.objects.values)
        return [
            text
            for text in (texts if is_loaded else ())
            if any(os.path.isfile(Path(text, mark)) for mark in marks)  # noqa: PTH113
            and not Path.cwd().is_relative_to(Path(text).resolve())
        ]

    def _portable(self, key: str, value: Any) -> Any:
        """A setting as the exported config has it."""
        written = str(self._written.get(key))
        if holds_secret(key, value, written):
            self._secrets[key] = str(value)
            variable = VARIABLE.search(written)
            if variable and os.environ.get(variable[1]) == value:
                return ENVIRONMENT + variable[1]
            log.warning("%s is a secret, so the exported model has null in its place.", key)
            return None
        if key.endswith("_target_") or not (isinstance(value, str) and os.path.exists(value)):  # noqa: PTH110
            return value
        path = Path(value).resolve()
        for place, source in self._included.items():
            if path.is_relative_to(source) and (path == source or looks_like_path(key, value)):
                return f"{CODE}{place / path.relative_to(source)}"
        # So that a model which needs the file fails in the export's own trial, and not later.
        return LEFT_OUT + path.name if looks_like_path(key, value) else value

    def _refuse_secrets(self, files: list[Path]) -> None:
        for file in filter(Path.exists, files):
            content = file.read_bytes()
            for key, secret in self._secrets.items():
                if len(secret) >= SHORTEST_SOUGHT_SECRET and secret.encode() in content:
                    raise UserError(
                        f"{file.name} holds the value of {key}, which is a secret and would be "
                        "exported with it. Take it out, and read it from an environment variable."
                    )


def _each(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _places(paths: list[str], root: Path) -> dict[Path, Path]:
    """Those in the project keep their place beside its modules."""
    places: dict[Path, Path] = {}
    root = root.resolve()
    for number, text in enumerate(dict.fromkeys(paths)):
        candidates = (Path(text).expanduser(), root / text)
        if (found := next(filter(os.path.exists, candidates), None)) is None:
            raise UserError(f"export.include names {text}, which does not exist.")
        if root.is_relative_to(path := found.resolve()):
            raise UserError(f"export.include={text} is the whole project. Name the files needed.")
        inside = path.is_relative_to(root)
        places[path.relative_to(root) if inside else Path(f"included-{number}", path.name)] = path
    return places
