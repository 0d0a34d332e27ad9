// Shows the text that a W8A8 node reports, on the node.
import { app } from "../../scripts/app.js";

const HEIGHT = 130;
const panels = new WeakMap();

const style = document.createElement("style");
style.textContent = `
  .w8a8-report {
    box-sizing: border-box; height: 100%; min-height: ${HEIGHT - 20}px; padding: 6px; overflow: auto;
    border-radius: 4px; background: var(--comfy-input-bg); color: var(--input-text);
    font: 11px/1.4 monospace; white-space: pre-wrap; overflow-wrap: anywhere; user-select: text; contain: size;
  }
  .w8a8-report:empty::before { content: "The report appears here after a run."; opacity: 0.6; }
  .w8a8-report > div { min-height: 1.4em; padding-left: 6ch; text-indent: -6ch; }
  .w8a8-report > .w8a8-warning { background: rgb(255 170 0 / 25%); }`;
document.head.append(style);

function addPanel(node) {
  const panel = document.createElement("div");
  panel.className = "w8a8-report";
  panel.tabIndex = 0;
  // Kept out of prompts and saved workflows, where it would describe another machine's run.
  const widget = node.addDOMWidget("w8a8_report", "w8a8_report", panel, { serialize: false, getMinHeight: () => HEIGHT });
  widget.serialize = false;
  panels.set(node, panel);
}

function show(node, output) {
  if (!output?.text) return;
  const lines = output.text.join("\n").split("\n");
  const rows = lines.map((line) => {
    const row = document.createElement("div");
    row.textContent = line; // never markup: layer and file names come from downloaded files
    if (line.startsWith("Warning:")) row.className = "w8a8-warning";
    return row;
  });
  panels.get(node)?.replaceChildren(...rows);
}

app.registerExtension({
  name: "W8A8.Report",

  nodeCreated(node) {
    if (node.constructor.nodeData?.category !== "W8A8") return;
    addPanel(node);
    node.setSize([Math.max(node.size[0], 400), node.computeSize()[1]]);
    const onExecuted = node.onExecuted;
    node.onExecuted = function (output) {
      onExecuted?.call(this, output);
      show(this, output);
    };
  },

  // A workflow came back with its results: from another tab, or from the history.
  onNodeOutputsUpdated(outputs) {
    for (const [id, output] of Object.entries(outputs)) show(app.graph.getNodeById(id), output);
  },
});
