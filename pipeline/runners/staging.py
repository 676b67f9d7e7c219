"""Building a wheel of the installed featpack for remote workers, however it was installed."""

import base64
import contextlib
import hashlib
import zipfile
from collections.abc import Iterable, Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ...storage.filesystems import files
from ...storage.job.plan import Plan

_FOLDERS = ("pipeline", "transforms", "reader", "storage", "quantization")
# The kinds of source whose library is in an extra of the same name.
_SOURCE_EXTRAS = {"delta", "iceberg", "lance", "bigquery"}


def worker_requirements(extras: Iterable[str] = ()) -> list[str]:
    """Return featpack's requirements, pinned to the installed versions so that workers compute the same results."""
    pinned = set()
    for requirement in map(Requirement, metadata.requires("featpack") or ()):
        if requirement.marker is None or any(requirement.marker.evaluate({"extra": e}) for e in ("", *extras)):
            requirement.marker = None
            with contextlib.suppress(metadata.PackageNotFoundError):  # Not installed here, so left unpinned.
                requirement.specifier = SpecifierSet(f"=={Version(metadata.version(requirement.name)).public}")
            pinned.add(str(requirement))
    return sorted(pinned)


def input_extras(plan: Plan) -> set[str]:
    """Return the extras that a plan's sources need. Only the plan tells where a catalog keeps a table's files."""
    extras = {table.source_kind for table in plan.tables} & _SOURCE_EXTRAS
    paths = (fragment.path for table in plan.tables for fragment in table.source.fragments)
    return extras | {extra for path in paths if (extra := files.extra_for(files.absolute(path)))}


def _sources() -> Iterator[tuple[str, bytes]]:
    for folder in _FOLDERS:
        spec = find_spec(f"featpack.{folder}")
        assert spec and spec.origin
        root = Path(spec.origin).parent
        for path in sorted(root.rglob("*")):
            relative = path.relative_to(root)
            if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in relative.parts):
                yield f"featpack/{folder}/{relative.as_posix()}", path.read_bytes()


def build_wheel(folder: Path, extras: Iterable[str] = ()) -> Path:
    """Write the wheel into `folder`, and return its path.

    This needs no build tool, network or checkout. The same installation gives the same bytes.
    """
    version = metadata.version("featpack")
    info, wheel = f"featpack-{version}.dist-info", folder / f"featpack-{version}-py3-none-any.whl"
    requirements = "".join(f"Requires-Dist: {requirement}\n" for requirement in worker_requirements(extras))
    contents = dict(_sources())
    contents[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: featpack\nVersion: {version}\n{requirements}".encode()
    contents[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: featpack\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = ""
    for name, content in contents.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
        record += f"{name},sha256={digest},{len(content)}\n"
    contents[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in contents.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return wheel
