"""Runs Python in a process of its own, as a user's machine would."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]


def run(*command, cwd=None, env=None):
    """The command's standard output. A failure shows all that it printed."""
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | (env or {})
    done = subprocess.run([str(part) for part in command], cwd=cwd, env=env, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, f"exit code {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def python(*arguments, cwd=None, env=None):
    return run(sys.executable, *arguments, cwd=cwd, env={"PYTHONUTF8": "1"} | (env or {}))


def script(source, *arguments, cwd=None, env=None):
    """Runs source code that can use `bootstrap`."""
    prelude = f"import sys; sys.path.insert(0, {str(TESTS)!r}); from support import bootstrap\n"
    return python("-c", prelude + source, *arguments, cwd=cwd, env=env)


def without(folder, *packages):
    """Environment variables under which these packages look uninstalled, and `folder` is importable."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({packages!r}))\n")
    return {"PYTHONPATH": os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))}
