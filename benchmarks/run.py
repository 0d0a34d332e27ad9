"""Runs benchmarks, each in a process of its own, prints their tables and keeps the rows in `results/`.

python benchmarks/run.py            every GPU topic, then the chart
python benchmarks/run.py layers     one topic; `--list` names them all
"""

from __future__ import annotations

import argparse
import datetime
import importlib
import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
RESULTS = HERE / "results"
# These measure error, not speed; some download models and take many minutes. They run only when named.
QUALITY_TOPICS = ("quality", "attention_quality", "calibration_quality", "calibration_demo")


def topics() -> list[str]:
    """A topic is a module here with a `run()` that returns rows."""
    return sorted(path.stem for path in HERE.glob("*.py") if "\ndef run(" in path.read_text("utf-8"))


def table(rows: list[dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([str(row.get(column, "")) for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def save(topic: str, rows: list[dict[str, Any]]) -> None:
    import torch

    setting = {
        "date": datetime.date.today().isoformat(),
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
        **{package: _version(package) for package in ("torch", "triton", "comfy-kitchen")},
    }
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{topic}.json").write_text(json.dumps({"version": 1, **setting, "rows": rows}, indent=1), "utf-8")
    print(f"\n## {topic}\n\n{setting}\n\n{table(rows)}")


def _run_here(topic: str) -> None:
    import torch

    if topic not in QUALITY_TOPICS and not torch.cuda.is_available():
        sys.exit(f"The {topic} benchmark needs a GPU.")
    sys.path += [str(HERE), str(HERE.parent / "tests")]
    bootstrap = importlib.import_module("support.bootstrap")
    bootstrap.load_pack()
    bootstrap.use_comfyui(cpu=not torch.cuda.is_available())
    save(topic, importlib.import_module(topic).run())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("topic", nargs="*")
    parser.add_argument("--list", action="store_true", help="name the topics and stop")
    arguments = parser.parse_args()
    if arguments.list:
        print("\n".join(topics()))
        return 0
    if unknown := set(arguments.topic) - set(topics()):
        parser.error(f"no topic {', '.join(sorted(unknown))}; there are: {', '.join(topics())}")
    if len(arguments.topic) == 1:
        _run_here(arguments.topic[0])
        return 0
    chosen = arguments.topic or [topic for topic in topics() if topic not in QUALITY_TOPICS]
    failed = [topic for topic in chosen if subprocess.call([sys.executable, __file__, topic])]
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
        return 1
    return 0 if arguments.topic else subprocess.call([sys.executable, str(HERE / "chart.py")])


if __name__ == "__main__":
    sys.exit(main())
