import shutil
import subprocess

import pytest

from support import bootstrap


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository of the working tree as it is now, uncommitted changes included."""
    if not shutil.which("git") or not (bootstrap.ROOT / ".git").exists():
        pytest.skip("needs git and a git checkout")
    folder = tmp_path_factory.mktemp("repository")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=bootstrap.ROOT, encoding="utf-8").split("\0"):
        if (bootstrap.ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(bootstrap.ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-verify", "-m", "Snapshot"]):
        subprocess.run([*git, *arguments], cwd=folder, check=True)
    return folder
