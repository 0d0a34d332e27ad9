"""Runs a real ComfyUI server on loopback, in a scratch folder, and talks to it over HTTP."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import bootstrap

Workflow = dict[str, dict[str, Any]]  # ComfyUI's API format: node id -> {"class_type": ..., "inputs": {...}}

START_TIMEOUT_S = 600
POLL_S = 0.05


class WorkflowError(RuntimeError):
    """ComfyUI refused a workflow, or one of its nodes raised."""


@dataclass(frozen=True)
class Result:
    outputs: dict[str, dict[str, list]]  # node id -> what it shows: "images", "text", ...
    seconds: float


class Server:
    """A context manager. Models, custom nodes and outputs live under `folder`, so ComfyUI's own stay untouched."""

    def __init__(self, folder: Path, flags: Sequence[str] = (), env: Mapping[str, str] | None = None) -> None:
        self.folder, self._flags, self._env = folder, list(flags), dict(env or {})
        self.custom_nodes = folder / "custom_nodes"
        self.custom_nodes.mkdir(parents=True, exist_ok=True)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def __enter__(self) -> "Server":
        # The server runs as it does for a user, so not under the tests' Triton interpreter.
        env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | self._env
        env.pop("PYTHONSAFEPATH", None)  # main.py imports its neighbours
        with open(self.folder / "server.log", "wb") as log:
            self._process = subprocess.Popen(self._command(), cwd=self.folder, env=env, stdout=log, stderr=log)
        try:
            self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    @property
    def log(self) -> str:
        return (self.folder / "server.log").read_text(encoding="utf-8", errors="replace")

    def model_path(self, kind: str, name: str) -> Path:
        """Where a file of that kind ("diffusion_models", "loras", ...) goes."""
        (self.folder / "models" / kind).mkdir(parents=True, exist_ok=True)
        return self.folder / "models" / kind / name

    def request(self, path: str, body: Any = None) -> bytes:
        """GET, or POST with a JSON body."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with self._opener.open(request, timeout=START_TIMEOUT_S) as response:
            return response.read()

    def json(self, path: str, body: Any = None) -> Any:
        return json.loads(self.request(path, body))

    def download(self, output: Mapping[str, str]) -> bytes:
        """The bytes of a file that a result lists."""
        return self.request("/view?" + urllib.parse.urlencode(output))

    def run(self, workflow: Workflow) -> Result:
        """Queues a workflow and waits for it."""
        try:
            queued = self.json("/prompt", {"prompt": workflow})
        except urllib.error.HTTPError as error:
            raise WorkflowError(_describe_refusal(error.read())) from None
        if queued.get("node_errors"):  # ComfyUI would run the valid outputs and drop the others
            raise WorkflowError(_describe_refusal(json.dumps(queued).encode()))
        while not (history := self.json(f"/history/{queued['prompt_id']}")):
            time.sleep(POLL_S)
        entry = history[queued["prompt_id"]]
        events = dict(entry["status"]["messages"])
        if failure := events.get("execution_error"):
            error = WorkflowError(f"{failure['node_type']} (node {failure['node_id']}): {failure['exception_message']}")
            raise error from RuntimeError("".join(failure["traceback"]))
        milliseconds = events["execution_success"]["timestamp"] - events["execution_start"]["timestamp"]
        return Result(entry["outputs"], milliseconds / 1000)

    def _command(self) -> list[str]:
        import torch

        comfyui = bootstrap.find_comfyui()
        if comfyui is None:
            raise FileNotFoundError("no ComfyUI found: set COMFYUI_PATH, or use ./dev, which fetches one")
        command = [sys.executable, str(comfyui / "main.py"), "--listen", "127.0.0.1", "--port", str(self._port)]
        command += ["--base-directory", str(self.folder), "--database-url", "sqlite:///:memory:", "--disable-api-nodes"]
        if not torch.cuda.is_available():
            command.append("--cpu")
        if not importlib.util.find_spec("comfyui_frontend_package"):
            command += ["--front-end-root", str(self.folder)]
        return command + self._flags

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        # Its own announcement, so that no request can reach another program that took the port meanwhile.
        while self.url not in self.log:
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"ComfyUI did not start:\n{self.log[-4000:]}")
            time.sleep(POLL_S)


def _describe_refusal(body: bytes) -> str:
    try:
        refusal = json.loads(body)
    except ValueError:
        return body.decode(errors="replace")
    lines = [
        f"{node['class_type']} (node {node_id}): {problem['message']}: {problem['details']}"
        for node_id, node in refusal.get("node_errors", {}).items()
        for problem in node["errors"]
    ]
    return "\n".join(lines) or refusal["error"]["message"]
