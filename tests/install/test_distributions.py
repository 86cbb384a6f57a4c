import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

import primcache
from primcache.core import settings

SOFTMAX = """
import json, torch, primcache
from primcache.core import library

x = torch.randn(64, 300)
with primcache.record() as recording:
    torch.testing.assert_close(primcache.softmax(x), x.softmax(-1))
    with primcache.override(route="onednn", strict=True):
        torch.testing.assert_close(primcache.softmax(x), x.softmax(-1))
kernels = [event.impl for event in recording.events]
print(json.dumps([kernels, primcache.__file__, library.loaded().path]))
"""
ONEDNN = {
    f"primcache/_onednn/{name}"
    for name in ("libdnnl-primcache.so", "LICENSE", "NOTICE", "THIRD-PARTY-PROGRAMS")
}
COMPILED_AGAIN = [pytest.param(name, marks=pytest.mark.long) for name in ("sdist", "repository")]


def install(environment, *arguments):
    command = [sys.executable, "-m", "pip", "--python", environment / "bin/python", "install"]
    return subprocess.check_output([*command, "--no-compile", *arguments], text=True)


def assert_ran_from(folder, output):
    (ours, onednns), package, library = json.loads(output)
    assert ours == "primcache:softmax"
    assert onednns.startswith("jit:")
    assert package.startswith(str(folder))
    assert library == os.path.join(os.path.dirname(package), "_onednn/libdnnl-primcache.so")


@pytest.mark.parametrize("source", ["wheel", *COMPILED_AGAIN])
def test_an_install_runs_both_kernels_and_spares_another_libdnnl(source, environment, request):
    python, command = environment / "bin/python", environment / "bin/primcache"
    another = environment / "lib/libdnnl.so.3"
    another.write_text("as conda's torch has one")
    path = request.getfixturevalue(source)
    install(environment, f"git+{path.as_uri()}" if source == "repository" else path)

    run = [command, "run", "--format", "html", "--output", "report.html", "--"]
    assert_ran_from(environment, subprocess.check_output([*run, python, "-c", SOFTMAX]))
    assert "<html" in (environment.parent / "report.html").read_text()
    assert another.read_text() == "as conda's torch has one"
    assert list(environment.glob("lib/libdnnl*")) == [another]


def test_the_wheel_serves_a_model_with_no_compiler_on_the_path(wheel, environment, monkeypatch):
    shutil.copy(Path(__file__).with_name("serve.py"), "serve.py")
    monkeypatch.setenv("PATH", str(environment / "bin"))
    for variable in ("CC", "CXX"):
        monkeypatch.delenv(variable, raising=False)
    install(environment, "--only-binary", ":all:", wheel)
    subprocess.run(["primcache", "doctor"], check=True)
    run = ["primcache", "run", "--fail-on", "fallback", "--", "python", "serve.py"]
    assert subprocess.check_output(run, text=True).startswith(str(environment))


def test_an_install_into_a_target_folder_has_its_library(wheel, tmp_path):
    # With --target, pip would install torch again. The other packages are this environment's.
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, wheel]
    subprocess.run(command, check=True)
    # Without site, the finder of an editable install stays out of the way.
    variables = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    output = subprocess.check_output([sys.executable, "-S", "-c", SOFTMAX], env=variables)
    assert_ran_from(tmp_path, output)


def test_pip_resolves_a_git_url(repository, environment):
    output = install(environment, "--dry-run", "--no-deps", f"git+{repository.as_uri()}")
    assert f"Would install primcache-{primcache.__version__}" in output


def test_one_wheel_serves_every_python_and_instruction_set(wheel):
    assert re.match(rf"primcache-{primcache.__version__}-cp310-abi3-manylinux_2_\d+_", wheel.name)
    with zipfile.ZipFile(wheel) as archive:
        extension = archive.read("primcache/_native.abi3.so")
    # Each build's steps have their names, with its namespace, in their type information.
    assert all(f"N9primcache{len(isa)}{isa}".encode() in extension for isa in settings.ISAS)


def test_the_wheel_holds_the_package_and_no_more(wheel, repository):
    sources = repository / "src"
    expected = {str(path.relative_to(sources)) for path in sources.rglob("*") if path.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    built = {"primcache/_native.abi3.so", *ONEDNN}
    assert {name for name in names if name[-1] != "/"} == expected | built
    assert {"primcache/py.typed", "primcache/__init__.pyi"} < names
    assert any(name.endswith(".html.jinja") for name in names)


def test_the_wheel_holds_no_path_of_the_build_machine(wheel, pytestconfig):
    # pip unpacks the sdist, and installs the build's requirements, in temporary folders.
    paths = (f"{tempfile.gettempdir()}/", sys.prefix, sys.base_prefix, pytestconfig.rootpath)
    with zipfile.ZipFile(wheel) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    # oneDNN names the file in which profilers look for generated code.
    library = "primcache/_onednn/libdnnl-primcache.so"
    contents[library] = contents[library].replace(b"/tmp/perf-", b"")
    found = [
        (name, path) for name in contents for path in paths if f"{path}".encode() in contents[name]
    ]
    assert found == []
