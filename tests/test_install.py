"""What a user gets from a wheel: the package alone, outside the checkout."""

import shutil
import sys
import zipfile

import pytest
from harness import ROOT, Project, result


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A wheel built from a copy of the tree, unpacked as pip would."""
    home = tmp_path_factory.mktemp("wheel")
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "outputs", "build")
    shutil.copytree(ROOT, home / "source", ignore=unwanted)
    build = (sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", home)
    Project(home / "builder").run(home / "source", command=build)
    (wheel,) = home.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(home / "site")
    return home / "site"


def test_the_wheel_holds_every_module_is_typed_and_has_no_top_level_conf(installed):
    tops = {path.name for path in installed.iterdir() if path.suffix != ".dist-info"}
    assert tops == {"runner", "hydra_plugins"}
    sources = [path.relative_to(ROOT) for path in (ROOT / "runner").rglob("*.py*")]
    wanted = [path for path in sources if path.suffix != ".pyc"] + ["runner/py.typed"]
    assert [path for path in wanted if not (installed / path).exists()] == []


def test_the_starter_project_works_from_the_wheel(installed, project, tmp_path_factory):
    empty = tmp_path_factory.mktemp("empty")
    there = {"cwd": empty, "env": {"PYTHONPATH": str(installed)}}
    where = project.run(
        "import runner; print(runner.__file__)", command=(sys.executable, "-c"), **there
    )
    assert where.startswith(str(installed))
    project.run("command=init", **there)
    project.run("experiment=mine", "run=a", "tracking.enabled=false", **there)
    assert result(empty / "a")["metrics"]["test/accuracy"] > 0.95
    assert "1 passed" in project.run(command=(sys.executable, "-m", "pytest"), **there)
    (empty / "project.py").write_text("mine")
    (empty / "test_project.py").unlink()
    assert "Nothing was written" in project.fail("command=init", **there)
    assert (empty / "project.py").read_text() == "mine" and not (empty / "test_project.py").exists()
