"""The released packages, taken from git history, for tests of upgrades."""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.harness.pages import REPOSITORY

#: The commits that were released, oldest first.
RELEASES = ("6a4ef64", "21fe3cd")
#: Set in a process that is to run the release. It names the folder that holds the release.
RELEASE_VARIABLE = "ANTFLOW_TEST_RELEASE"

# An editable install of the checkout would supply every module that the release lacks, and so hide
# a message that only new code can open. Python runs this file at start-up.
_SITECUSTOMIZE = """\
import sys

sys.meta_path[:] = [
    finder for finder in sys.meta_path if "__editable___celery_antflow" not in finder.__module__
]
"""


def install_release(folder, commit=RELEASES[-1], repository=REPOSITORY):
    """Unpack the released package and its docs into `folder`, which then goes on PYTHONPATH."""
    with tempfile.TemporaryFile() as archive:
        git = subprocess.run(
            ["git", "archive", commit, "celery_antflow", "docs", "README.md"],
            cwd=repository,
            stdout=archive,
            stderr=subprocess.PIPE,
            text=True,
            check=False,
        )
        if git.returncode:
            raise RuntimeError(
                f"The upgrade tests need commit {commit}, and git cannot find it in "
                f"{repository}. In a shallow clone, run `git fetch --unshallow`. "
                f"Git said: {git.stderr.strip()}"
            )
        archive.seek(0)
        with tarfile.open(fileobj=archive) as files:
            # Python 3.12 warns unless a filter is chosen, and early 3.10 releases have none.
            files.extraction_filter = getattr(tarfile, "data_filter", None)
            files.extractall(folder)
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)


def assert_running_release(folder):
    """Fail unless every module of the package that this process has loaded is the release's."""
    strangers = [
        module.__file__
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] == "celery_antflow"
        and not Path(module.__file__).is_relative_to(folder)
    ]
    assert not strangers, f"This process should run the release, but it loaded {strangers}."


def use_release(site, commit):
    """Make `released=True` mean this commit on a site."""
    site.release = site.directory / "release"
    install_release(site.release, commit)
