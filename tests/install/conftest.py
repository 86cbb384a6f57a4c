"""Builds the distributions once, and makes new environments to install them in."""

import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement


def installed_with(name):
    """A distribution and all that it requires, by name."""
    found = {}
    pending = [Requirement(name)]
    while pending:
        wanted = pending.pop()
        distribution = found[wanted.name] = importlib.metadata.distribution(wanted.name)
        for requirement in map(Requirement, distribution.requires or ()):
            marker = requirement.marker
            applies = not marker or any(marker.evaluate({"extra": e}) for e in ("", *wanted.extras))
            if applies and requirement.name not in found:
                pending.append(requirement)
    return found


@pytest.fixture(scope="session")
def repository(tmp_path_factory, pytestconfig):
    """A git repository of the working tree's files, so that uncommitted changes are tested too."""
    copy = tmp_path_factory.mktemp("repository")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=pytestconfig.rootpath, text=True).split("\0"):
        if (pytestconfig.rootpath / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(pytestconfig.rootpath / name, copy / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Copy"]):
        subprocess.run(["git", *command], cwd=copy, check=True)
    return copy


@pytest.fixture(scope="session")
def sdist(repository, tmp_path_factory):
    """Built from a clone, which is all that pip gets from a git URL."""
    clone, folder = tmp_path_factory.mktemp("clone"), tmp_path_factory.mktemp("sdist")
    subprocess.run(["git", "clone", "--quiet", repository, clone], check=True)
    subprocess.run([sys.executable, "-m", "build", "--sdist", "-o", folder, clone], check=True)
    (path,) = folder.iterdir()
    return path


@pytest.fixture(scope="session")
def wheel(repository, tmp_path_factory):
    """What `make wheel` gives, by way of an sdist. The short form compiles nothing else."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, repository / "scripts/build_wheel.py", folder], check=True)
    (path,) = folder.iterdir()
    return path


@pytest.fixture(scope="session")
def only_torch(tmp_path_factory):
    """A folder of links to torch and its requirements, which are too large to install again."""
    folder = tmp_path_factory.mktemp("torch")
    for distribution in installed_with("torch").values():
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(distribution.locate_file(top))
    return folder


@pytest.fixture
def environment(tmp_path, only_torch, monkeypatch):
    """The prefix of a new environment, as a user who has only torch would have it."""
    prefix = tmp_path / "environment"
    venv.create(prefix, symlinks=True)
    packages = sysconfig.get_path("purelib", vars={"base": prefix})
    Path(packages, "torch.pth").write_text(f"{only_torch}\n")
    monkeypatch.chdir(tmp_path)
    for variable in ("PYTHONPATH", "PRIMCACHE_DNNL_LIBRARY"):
        monkeypatch.delenv(variable, raising=False)
    yield prefix
    shutil.rmtree(prefix)
