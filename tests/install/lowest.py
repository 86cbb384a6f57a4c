"""Prints the lowest declared version of each dependency, or with --check, asserts they're in use.

torch is left to `make test-torch`, and the tools of development have no lowest versions.
"""

import sys
from importlib.metadata import requires, version

from packaging.requirements import Requirement
from packaging.version import Version

EXTRAS = ("prometheus", "testing")

for requirement in map(Requirement, requires("primcache")):
    name, marker = requirement.name, requirement.marker
    if name == "torch" or (marker and not any(marker.evaluate({"extra": e}) for e in EXTRAS)):
        continue
    (lowest,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
    if "--check" in sys.argv:
        assert Version(version(name)) == Version(lowest), f"{name} {version(name)}, not {lowest}"
    else:
        print(f"{name}=={lowest}")
