"""An environment's release folder. Two writers at once would spoil it."""

import hashlib
import shutil
from pathlib import Path

from django.conf import settings

from shop.errors import ExplainedError


def publish(environment: str, version: str) -> str:
    """Pack the source folder, make it the live release, and return its checksum."""
    folder = _folder(environment)
    folder.mkdir(parents=True, exist_ok=True)
    packed = Path(shutil.make_archive(str(folder / "incoming"), "gztar", settings.DEPLOY_SOURCE))
    checksum = _checksum(packed)
    archive = packed.replace(folder / f"{version}-{checksum[:12]}.tar.gz")
    note = folder / "incoming.txt"
    note.write_text(f"{version} {archive.name} {checksum}\n")
    note.replace(folder / "live.txt")
    return checksum


def verify(environment: str) -> str:
    """Check the live release against its checksum, and return its version, if there is one."""
    folder = _folder(environment)
    if not (folder / "live.txt").exists():
        return ""
    version, archive, checksum = (folder / "live.txt").read_text().split()
    if _checksum(folder / archive) != checksum:
        raise ExplainedError(f"Release {version} of {environment} is damaged; deploy it again.")
    return version


def _folder(environment: str) -> Path:
    return Path(settings.DATA_DIR, "releases", environment)


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
