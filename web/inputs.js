// What the front end does for its own nodes' inputs, or only in its newer renderer.
import { app } from "../../scripts/app.js";
import { applyTextReplacements } from "../../scripts/utils.js";

const PATTERN_BOX_HEIGHT = 76;

// The classic renderer names a text box only by its placeholder, which is gone once the box is filled.
function label(widget) {
  const text = `<text x="3" y="10" font-size="10" font-family="sans-serif" fill="#999">${widget.name}</text>`;
  const svg = `<svg xmlns="http://www.w3.org/2000/svg" width="100" height="14">${text}</svg>`;
  Object.assign(widget.element.style, {
    paddingTop: "15px",
    backgroundImage: `url("data:image/svg+xml,${encodeURIComponent(svg)}")`,
    backgroundRepeat: "no-repeat",
    backgroundAttachment: "local",
  });
}

app.registerExtension({
  name: "W8A8.Inputs",

  nodeCreated(node) {
    if (node.constructor.nodeData?.category !== "W8A8") return;
    for (const widget of node.widgets ?? []) {
      if (widget.name === "filename_prefix") widget.serializeValue = () => applyTextReplacements(app, widget.value);
      if (["exclude", "overrides", "prompts"].includes(widget.name)) label(widget);
      // So that a taller node gives its room to the report.
      if (["exclude", "overrides"].includes(widget.name)) widget.options.getMaxHeight = () => PATTERN_BOX_HEIGHT;
    }
  },
});
