"""One real ComfyUI server for every test here. On an NVIDIA card it uses dynamic VRAM, as it does for users."""

import pytest

from support import bootstrap, browser, workbench
from support.server import Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    server = workbench.stock(Server(tmp_path_factory.mktemp("comfyui")))
    bootstrap.copy_pack(server.custom_nodes / "ComfyUI-W8A8")
    with server:
        assert "W8A8Patch" in server.json("/object_info"), server.log
        yield server


@pytest.fixture
def bench(server):
    return workbench.Workbench(server)


@pytest.fixture(scope="module")
def editor(server):
    pytest.importorskip("playwright")
    if not browser.CHROMIUM:
        pytest.skip("needs Chromium: put it on PATH, or name it in W8A8_CHROMIUM")
    with browser.open_editor(server) as editor:
        yield editor
    assert editor.errors == []
