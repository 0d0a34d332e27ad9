// Shows a W8A8 node's report on the node, below what its last sampling run said, and says when either is old.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { ComfyWidgets } from "../../scripts/widgets.js";

const WIDGET = "report";
const HEIGHT = 150;
const CHANGED = "OLD REPORT: the workflow has changed since. Run it again.";
const NOT_RUN = "OLD REPORT: from an earlier run.";
const OLD_RUN = "OLD: an earlier sampling run";

// Undo and tab switches rebuild the nodes, so reports are kept here, by workflow and execution id.
const reports = new Map(); // key -> { text, token, settings, current }
const runs = new Map(); // a report's token -> for each sampler, by its key, { lines, title, sampling, current }
const jobs = new Map(); // prompt id -> what `snapshot` gave when it was queued
let queueing = Promise.resolve();

const style = document.createElement("style");
style.textContent = `
  textarea[data-w8a8-report] { font: 11px/1.4 monospace; }
  [data-node-id] textarea[data-w8a8-report] { min-height: ${HEIGHT}px; }`;
document.head.append(style);

const boxOf = (node) => node.widgets?.find((widget) => widget.options?.["data-w8a8-report"]);

// Each node that is wanted, once for each use of its subgraph. A path is the subgraph nodes around it, then itself.
function* paths(wanted = boxOf, graph = app.rootGraph, around = []) {
  for (const node of graph.nodes) {
    if (node.subgraph) yield* paths(wanted, node.subgraph, [...around, node]);
    else if (wanted(node)) yield [...around, node];
  }
}

const maySample = (node) => node.inputs?.some((input) => ["MODEL", "GUIDER"].includes(input.type));

const executionId = (path) => path.map((node) => node.id).join(":");
const keyOf = (path) => `${app.rootGraph.id}/${executionId(path)}`;

// All that a node's result depends on, as text: the mode, widgets and wires of the node and of those that feed it.
// A seed changes as soon as a run is queued, and has no bearing on what that run's lines say.
function settingsOf(path, withSeeds = true) {
  const nodes = new Set(path);
  const facts = [];
  for (const node of nodes) {
    const links = node.inputs.map((input) => node.graph.getLink(input.link)).filter(Boolean);
    const saved = (node.widgets ?? []).filter((each) => each.serialize !== false && each.options?.serialize !== false);
    const widgets = saved.filter((each) => withSeeds || !/seed$/.test(each.name));
    const wires = links.map((link) => `${node.inputs[link.target_slot]?.name} ${link.origin_id} ${link.origin_slot}`);
    facts.push(JSON.stringify([node.type, node.mode, widgets.map((widget) => widget.value), wires.sort()]));
    const inner = path.includes(node) ? [] : (node.subgraph?.nodes ?? []);
    for (const source of [...links.map((link) => node.graph.getNodeById(link.origin_id)), ...inner]) {
      if (source) nodes.add(source);
    }
  }
  return facts.sort().join();
}

function snapshot() {
  const describe = (path) => ({
    key: keyOf(path),
    title: path.at(-1).title,
    settings: boxOf(path.at(-1)) && settingsOf(path),
    sampling: maySample(path.at(-1)) && settingsOf(path, false),
  });
  return new Map([...paths(() => true)].map((path) => [executionId(path), describe(path)]));
}

// What the samplers that used a node's model have said of it, each in a paragraph.
function runsOf(report) {
  const here = new Map([...paths(() => true)].map((path) => [keyOf(path), path]));
  const all = [...(runs.get(report.token) ?? [])].filter(([key]) => key.startsWith(`${app.rootGraph.id}/`));
  return all.map(([key, { lines, title, sampling, current }]) => {
    const path = here.get(key);
    const holds = current && path && (!sampling || sampling === settingsOf(path, false));
    return [`${holds ? "Last run" : OLD_RUN}, in ${title}:`, ...lines].join("\n");
  });
}

function recordRun(job, { token, lines, node }) {
  const id = String(node).split(".")[0]; // a node that expands into others gives them its id as a prefix
  const sampler = job.get(id);
  if (!sampler) return;
  const kept = [...(runs.get(token) ?? [])].filter(([, run]) => run.current);
  const title = `${sampler.title} #${id}`;
  const run = { lines, title, sampling: sampler.sampling, current: !sampler.unknown };
  runs.set(token, new Map([...kept, [sampler.key, run]].filter(([, each]) => each.lines.length)));
}

function textOf(path) {
  const report = reports.get(keyOf(path));
  if (!report) return "";
  if (report.settings !== settingsOf(path)) return `${CHANGED}\n\n${report.text}`;
  return [...(report.current ? runsOf(report) : [NOT_RUN]), report.text].join("\n\n");
}

function refresh() {
  const uses = new Map();
  for (const path of paths()) uses.set(path.at(-1), [...(uses.get(path.at(-1)) ?? []), path]);
  for (const [node, all] of uses) {
    const titled = (path) => `In ${path.at(-2).title} #${executionId(path.slice(0, -1))}:\n${textOf(path)}`;
    const text = all.length > 1 ? all.filter(textOf).map(titled).join("\n\n") : textOf(all[0]);
    const box = boxOf(node);
    if (box.value === text && box.element.value === text) continue;
    box.value = text;
    // The first lines matter most. Each renderer has an element of its own.
    const drawn = document.querySelectorAll(`[data-node-id="${CSS.escape(node.id)}"] [data-w8a8-report]`);
    for (const element of [box.element, ...drawn]) element.scrollTop = 0;
  }
}

function record(target, text, token) {
  if (target?.settings || target?.unknown) reports.set(target.key, { text, token, settings: target.settings, current: true });
}

function setCurrent(targets, current) {
  for (const target of targets) {
    const report = reports.get(target?.key);
    if (report) report.current = current && report.settings === target.settings;
    for (const bySampler of runs.values()) {
      const run = bySampler.get(target?.key);
      if (run) run.current = current && run.sampling === target.sampling;
    }
  }
}

// A result belongs to the workflow as it was queued, whatever has been edited or opened since.
function followRuns() {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (...args) {
    const job = snapshot();
    const answer = queuePrompt.apply(this, args);
    const noted = answer.then(
      (accepted) => jobs.set(accepted.prompt_id, job),
      () => setCurrent(job.values(), false),
    );
    queueing = queueing.then(() => noted);
    noted.then(refresh);
    return answer;
  };
  const on = (event, handle) =>
    api.addEventListener(event, async ({ detail }) => {
      await queueing; // a run's first events can come before the answer that gives its id
      // A run that was queued before the page loaded has unknown settings, so its reports show as old.
      const unknown = () => new Map([...snapshot()].map(([id, { key, title }]) => [id, { key, title, unknown: true }]));
      handle(jobs.get(detail.prompt_id) ?? unknown(), detail);
      refresh();
    });
  on("execution_start", (job) => setCurrent(job.values(), false));
  on("execution_cached", (job, { nodes }) => setCurrent(nodes.map((id) => job.get(id)), true));
  on("executed", (job, { node, output }) => {
    if (output?.text) record(job.get(node), output.text.join("\n"), output.w8a8_token?.[0]);
  });
  on("w8a8.after_run", recordRun);
  on("execution_error", (job, error) => record(job.get(error.node_id), `Error: ${error.exception_message}`));
  for (const end of ["execution_success", "execution_error", "execution_interrupted"]) {
    on(end, (_, detail) => jobs.delete(detail.prompt_id));
  }
}

app.registerExtension({
  name: "W8A8.Report",

  setup() {
    followRuns();
    api.addEventListener("graphChanged", refresh);
  },

  nodeCreated(node) {
    if (node.constructor.nodeData?.category !== "W8A8") return;
    const placeholder = "The report appears here after a run.";
    const { widget } = ComfyWidgets.STRING(node, WIDGET, ["STRING", { multiline: true, placeholder }], app);
    // Kept out of prompts and saved workflows, where it would describe another machine's run.
    widget.serialize = false;
    Object.assign(widget.options, { serialize: false, hideInPanel: true, read_only: true, getMinHeight: () => HEIGHT });
    // Marks the text box of either renderer: the newer one makes attributes of options.
    widget.options["data-w8a8-report"] = widget.element.dataset.w8a8Report = "true";
    widget.element.readOnly = true;
    const [width, height] = node.comfyClass === "W8A8Doctor" ? [760, 480] : [400, 0]; // its tables must not wrap
    node.setSize([Math.max(node.size[0], width), Math.max(node.computeSize()[1], height)]);
    setTimeout(refresh); // once it is in a graph, where it may inherit the text of an earlier node with its id
  },

  afterConfigureGraph: refresh,

  // A workflow from the history comes with its results.
  onNodeOutputsUpdated(outputs) {
    for (const path of paths()) {
      const text = outputs[executionId(path)]?.text ?? outputs[`${path.at(-1).graph.id}:${path.at(-1).id}`]?.text;
      if (!text || reports.has(keyOf(path))) continue;
      reports.set(keyOf(path), { text: text.join("\n"), settings: settingsOf(path), current: false });
    }
    refresh();
  },
});
