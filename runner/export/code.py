"""Finding the code that a model needs: the user's own modules, and installed packages."""

import ast
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

LIBRARY = Path(sysconfig.get_path("stdlib"))


def own_modules(names: Iterable[str]) -> dict[Path, Path]:
    """The files of the modules that are not installed, and of all that these import in turn.

    Each is given by its place below `sys.path`. Imports inside functions count too.
    """
    roots = [root for entry in sys.path if not _is_installed(root := Path(entry).resolve())]
    files: dict[Path, Path] = {}
    waiting = list(names)
    while waiting:
        parts = waiting.pop().split(".")
        for end in range(1, len(parts) + 1) if parts[0] not in ("runner", "__main__") else ():
            place, file = _file_of(parts[:end], roots)
            if file and place not in files:
                files[place] = file
                waiting += imports_in(file, place)
    return files


def imports_in(file: Path, place: Path) -> Iterator[str]:
    """The dotted name of everything that a source file imports."""
    for node in ast.walk(ast.parse(file.read_bytes())) if file.suffix == ".py" else ():
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = place.parts[: -node.level] if node.level else ()
            owner = [*package, *filter(None, [node.module])]
            yield from (".".join([*owner, alias.name]) for alias in node.names)


def requirements(imported: Iterable[str]) -> list[str]:
    """The installed packages behind these imports, at their versions. The runner is bundled."""
    providers = metadata.packages_distributions()
    tops = {name.partition(".")[0] for name in imported} - {"runner", "mlflow", "hydra_plugins"}
    packages = {"mlflow", *(package for top in tops for package in providers.get(top, ()))}
    # A build's label, as in 2.13.0+cpu, is unknown to most indexes.
    return sorted(f"{name}=={metadata.version(name).partition('+')[0]}" for name in packages)


def _file_of(parts: list[str], roots: list[Path]) -> tuple[Path, Path | None]:
    module = sys.modules.get(".".join(parts))
    if (loaded := getattr(module, "__dict__", {}).get("__file__")) and Path(loaded).is_file():
        file = Path(loaded)
        folder = parts if file.stem == "__init__" else parts[:-1]
        return Path(*folder, file.name), None if _is_installed(file) else file
    for root in roots:
        for place in (Path(*parts, "__init__.py"), Path(*parts[:-1], f"{parts[-1]}.py")):
            if (root / place).is_file():
                return place, root / place
    return Path(), None


def _is_installed(path: Path) -> bool:
    return path.is_relative_to(LIBRARY) or bool({"site-packages", "dist-packages"} & {*path.parts})
