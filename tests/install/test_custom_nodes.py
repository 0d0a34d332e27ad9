"""The pack as a custom node: packed by comfy-cli, installed by ComfyUI Manager's code, run in a clean ComfyUI.

The Registry's servers are out of reach of a test, so Manager is handed the archive's address directly.
"""

import functools
import http.server
import importlib.util
import json
import threading
import zipfile

import pytest

from support import bootstrap, models, processes, workbench
from support.server import Server

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("comfy_cli", "comfyui_manager"))), reason="needs comfy-cli and Manager"
)

MANAGER = """
import importlib.metadata, json, types
base, kind, source, name = sys.argv[1:]
bootstrap.use_comfyui(cpu=True)
importlib.import_module("comfy.cli_args").args.base_directory = base
from comfyui_manager.glob.manager_core import unified_manager as manager

def packages():
    return sorted((d.name, d.version) for d in importlib.metadata.distributions())

before = packages()
if kind == "archive":
    release = types.SimpleNamespace(version="0.1.0", download_url=source)
    outcome = manager._cnr_install(name, release, instant_execution=True)
else:
    outcome = manager.repo_install(source, f"{base}/custom_nodes/{name}", instant_execution=True)
print(json.dumps({"installed": outcome.result, "message": outcome.msg, "same packages": packages() == before}))
"""


@pytest.fixture(scope="module")
def comfy_cli(repository, tmp_path_factory):
    home = str(tmp_path_factory.mktemp("home"))
    env = {"HOME": home, "USERPROFILE": home, "XDG_CONFIG_HOME": home, "DO_NOT_TRACK": "1"}
    return lambda *words: processes.python("-m", "comfy_cli", "--skip-prompt", *words, cwd=repository, env=env)


@pytest.fixture(scope="module")
def archive(comfy_cli, repository):
    comfy_cli("node", "pack")
    return repository / "node.zip"


@pytest.fixture(scope="module")
def archive_url(archive):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{web.server_port}/{archive.name}"
        web.shutdown()


def test_registry_validation_passes(comfy_cli):
    assert "All validation checks passed" in comfy_cli("--no-json", "node", "validate")


def test_archive_holds_what_users_need_and_runs_no_installer(archive):
    top_level = {name.split("/")[0] for name in zipfile.ZipFile(archive).namelist()}

    assert top_level == {*bootstrap.SHIPPED, "LICENSE", "README.md", "docs", "examples"}


@pytest.mark.parametrize(
    ("kind", "name", "missing"), [("archive", "comfyui-w8a8", ["triton"]), ("clone", "my nodes (é) v1.2", [])]
)
def test_manager_installs_it_and_it_samples(kind, name, missing, archive_url, repository, tmp_path):
    server = workbench.stock(Server(tmp_path, env=processes.without(tmp_path / "site", *missing)))
    source = archive_url if kind == "archive" else repository.as_uri().replace("file://", "file://localhost")

    outcome = json.loads(processes.script(MANAGER, tmp_path, kind, source, name).splitlines()[-1])

    assert outcome["installed"], outcome["message"]
    assert outcome["same packages"]
    with server:
        bench = workbench.Workbench(server)
        assert "W8A8Patch" in bench.definitions, server.log
        original = bench.load()
        quantized, expected = bench.latents(
            bench.sample(bench.add("W8A8Patch", model=original)), bench.sample(original)
        )
        assert 0 < models.relative_error(quantized, expected) < 0.05
        assert any(script.endswith("report.js") for script in server.json("/extensions"))
        assert server.json("/workflow_templates")[name]
