"""ComfyUI's real front end in headless Chromium, driven by mouse and keyboard."""

import contextlib
import json
import os
import re
import shutil

CHROMIUM = os.environ.get("W8A8_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
TIMEOUT_MS = 120_000

_SCREEN_POINT = """([id, kind, name]) => {
    const node = app.graph.getNodeById(id);
    const slot = (slots) => slots.findIndex((each) => each.name === name);
    const widget = node.widgets?.find((each) => each.name === name);
    const point = {
        input: () => node.getInputPos(slot(node.inputs)),
        output: () => node.getOutputPos(slot(node.outputs)),
        widget: () => [node.pos[0] + node.size[0] / 2, node.pos[1] + widget.y + 10],
        title: () => [node.pos[0] + node.size[0] / 2, node.pos[1] - 15],
    }[kind]();
    return app.canvasPosToClientPos(point);
}"""

_RUNS = r"(?:(?:Last run|OLD: an earlier)[^\n]*\n(?:[^\n]+\n)+\n)*"

_RUN = """async () => {
    const ends = ["execution_success", "execution_error"];
    const ended = new Promise((done) => ends.forEach((end) => app.api.addEventListener(end, done, { once: true })));
    await app.queuePrompt(0);
    if (!app.lastNodeErrors || !Object.keys(app.lastNodeErrors).length) await ended;
}"""


@contextlib.contextmanager
def open_editor(server):
    from playwright.sync_api import sync_playwright

    server.request("/settings", {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False})
    with sync_playwright() as playwright:
        # No name resolves, so the page can reach nothing but the test server.
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        page = browser.new_page(viewport={"width": 1500, "height": 950}, locale="en-US")
        page.set_default_timeout(TIMEOUT_MS)
        editor = Editor(page)
        page.goto(server.url)
        editor.wait_until_ready()
        yield editor
        browser.close()


class Editor:
    """The canvas has no elements to click, so positions come from the graph."""

    def __init__(self, page):
        self.page = page
        self.errors = []
        page.on("pageerror", lambda error: self.errors.append(error.stack or error.message))

    def wait_until_ready(self):
        self.page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")
        self.page.wait_for_function("!window.app.extensionManager.spinner")

    def restart(self):
        """Reloads the page with nothing remembered in the browser."""
        url = self.page.url.partition("#")[0]
        self.page.goto(f"{url}system_stats")  # the editor writes its drafts as it closes
        self.page.evaluate("localStorage.clear(); sessionStorage.clear()")
        self.page.goto(url)
        self.wait_until_ready()

    def set(self, setting, value):
        self.page.evaluate("([id, value]) => app.extensionManager.setting.set(id, value)", [setting, value])

    def command(self, name):
        self.page.evaluate("async (name) => { await app.extensionManager.command.execute(name) }", name)

    def settle(self):
        """Waits until the canvas has been drawn, which is when widgets get their places."""
        self.page.evaluate("app.canvas.draw(true, true); new Promise((done) => requestAnimationFrame(done))")

    def node_id(self, node_type):
        find = "(type) => app.canvas.graph.nodes.find((node) => node.type === type)?.id"
        return self.page.wait_for_function(find, arg=node_type).json_value()

    def point(self, node_type, kind, name=""):
        self.settle()
        return self.page.evaluate(_SCREEN_POINT, [self.node_id(node_type), kind, name])

    def load(self, workflow):
        """Opens an API-format workflow in a new tab."""
        self.page.evaluate("app.canvas.setGraph(app.rootGraph)")
        self.page.evaluate("async (workflow) => { await app.loadApiJson(workflow, 'test') }", workflow)
        self.settle()

    def open(self, workflow):
        """The same, as if it had been saved and opened again."""
        self.load(workflow)
        self.page.evaluate("async () => { await app.loadGraphData(app.rootGraph.serialize()) }")

    def search(self, words, x, y):
        """Double-clicks the empty canvas and types. A dialog that is still fading out swallows the clicks."""
        from playwright.sync_api import TimeoutError

        box = self.page.get_by_role("combobox", name="Add a node")
        self.page.get_by_role("dialog").wait_for(state="hidden")
        for _ in range(3):
            self.page.mouse.dblclick(x, y)
            with contextlib.suppress(TimeoutError):
                box.wait_for(timeout=15_000)
                break
        box.fill(words)

    def add_by_search(self, words, title, x, y):
        """Searches, and puts the node down there."""
        self.search(words, x, y)
        self.page.get_by_role("option", name=title).first.click()
        self.page.get_by_role("dialog").wait_for(state="hidden")
        self.page.mouse.move(x, y, steps=4)
        self.page.mouse.click(x, y)

    def choose(self, node_type, widget, value):
        self.page.mouse.click(*self.point(node_type, "widget", widget))
        self.page.get_by_role("menuitem", name=value, exact=True).click()

    def queue(self):
        self.page.get_by_role("button", name="Run", exact=True).first.click()

    def connect(self, source, output, target, input_name):
        self.page.mouse.move(*self.point(source, "output", output))
        self.page.mouse.down()
        self.page.mouse.move(*self.point(target, "input", input_name), steps=4)
        self.page.mouse.up()

    def run(self):
        """Queues the workflow, and waits until it has ended in any way."""
        self.page.evaluate(_RUN)

    def edit(self, node_type, script):
        """Runs `script` on `node` as one step that can be undone. It works in both renderers."""
        self.page.evaluate(
            f"(id) => {{ const node = app.canvas.graph.getNodeById(id); {script};"
            "app.extensionManager.workflow.activeWorkflow.changeTracker.checkState() }",
            self.node_id(node_type),
        )

    def set_widget(self, node_type, name, value):
        self.edit(node_type, f"node.widgets.find((each) => each.name === '{name}').value = {json.dumps(value)}")

    def box(self, node_type):
        """The element that shows a node's report, in the renderer that is on."""
        node = self.node_id(node_type)
        widget = "app.canvas.graph.getNodeById(id).widgets.find((each) => each.name === 'report')"
        self.page.evaluate(f"(id) => {{ {widget}.element.dataset.of = id }}", node)
        return self.page.locator(f'[data-of="{node}"]:visible, [data-node-id="{node}"] [data-w8a8-report]:visible')

    def report(self, node_type, pattern):
        """The report on screen without the lines of sampling runs above it, once it starts with `pattern`."""
        return re.sub(f"^{_RUNS}", "", self.shown(node_type, _RUNS + pattern))

    def shown(self, node_type, pattern):
        """All the text on the node, once it starts with `pattern`."""
        from playwright.sync_api import expect

        box = self.box(node_type)
        expect(box).to_have_value(re.compile(f"^{pattern}", re.DOTALL), timeout=TIMEOUT_MS)
        return box.input_value()

    def prompt(self):
        """The workflow as the front end would queue it."""
        return self.page.evaluate("async () => (await app.graphToPrompt()).output")
