import json
import subprocess
import sys
import tempfile
import zipfile

import pytest

import primcache

SOFTMAX = """
import json, torch, primcache
from primcache.core import library

x = torch.randn(64, 300)
with primcache.override(strict=True), primcache.record() as recording:
    torch.testing.assert_close(primcache.softmax(x), x.softmax(-1))
print(json.dumps([recording.events[0].impl, primcache.__file__, library.loaded().path]))
"""


@pytest.mark.parametrize("source", ["wheel", "sdist", "repository"])
def test_an_install_runs_softmax_in_onednn(source, environment, request):
    python, command = environment / "bin/python", environment / "bin/primcache"
    path = request.getfixturevalue(source)
    target = f"git+{path.as_uri()}" if source == "repository" else path
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", target]
    subprocess.run(install, check=True)

    run = [command, "run", "--format", "html", "--output", "report.html", "--"]
    output = subprocess.check_output([*run, python, "-c", SOFTMAX], text=True)
    implementation, package, library = json.loads(output)
    assert implementation.startswith("jit:")
    assert package.startswith(str(environment))
    assert library.startswith(str(environment))
    assert "<html" in (environment.parent / "report.html").read_text()


def test_one_wheel_serves_every_python(wheel):
    assert wheel.name.startswith(f"primcache-{primcache.__version__}-cp310-abi3-")


def test_the_wheel_holds_the_package_and_no_more(wheel, repository):
    sources = repository / "src"
    expected = {str(path.relative_to(sources)) for path in sources.rglob("*") if path.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert {name for name in names if name[-1] != "/"} == expected | {"primcache/_native.abi3.so"}
    assert {"primcache/py.typed", "primcache/__init__.pyi"} < names
    assert any(name.endswith(".html.jinja") for name in names)


def test_the_wheel_holds_no_path_of_the_build_machine(wheel, pytestconfig):
    # pip unpacks the sdist, and installs the build's requirements, in temporary folders.
    paths = (f"{tempfile.gettempdir()}/", sys.prefix, sys.base_prefix, pytestconfig.rootpath)
    with zipfile.ZipFile(wheel) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    found = [
        (name, path) for name in contents for path in paths if f"{path}".encode() in contents[name]
    ]
    assert found == []
