"""Samples one seed with and without W8A8Patch in a headless ComfyUI, and writes both results side by side."""

import argparse
import copy
import io
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from PIL import Image, ImageSequence

sys.path[:0] = [str(Path(__file__).parent), str(Path(__file__).parents[1] / "tests")]
import sheet

from support import bootstrap
from support.graph import Definitions, Graph, is_link, output
from support.server import Server, Workflow, WorkflowError

HERE = Path(__file__).resolve().parent
PICTURE_SUFFIXES = (".png", ".webp", ".jpg", ".jpeg", ".gif")


def read_workflow(path: Path) -> Workflow:
    try:
        workflow = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise WorkflowError(f"cannot read {path}: {error}") from None
    nodes = list(workflow.values()) if isinstance(workflow, dict) else []
    if not nodes or not all(map(_is_node, nodes)):
        raise WorkflowError(f"{path} is not in API format. In ComfyUI, choose File > Export (API).")
    if any(node["class_type"].startswith("W8A8") for node in nodes):
        raise WorkflowError(f"{path} already has a W8A8 node. Give the workflow without it: the demo adds its own.")
    return workflow


def _is_node(node: Any) -> bool:
    return isinstance(node, dict) and isinstance(node.get("class_type"), str) and isinstance(node.get("inputs"), dict)


def prepare(folder: Path, own_files: bool) -> Server:
    """A server with this checkout and the demo model and, for the user's workflow, their models and other packs."""
    pack = folder / "custom_nodes" / "w8a8-demo"
    pack.mkdir(parents=True)
    shutil.copy(HERE / "custom_node.py", pack / "__init__.py")
    shutil.copy(HERE / "codec.py", pack)
    bootstrap.copy_pack(folder / "custom_nodes" / "w8a8-checkout")
    paths = {"diffusion_models": str(HERE)}
    flags = ["--extra-model-paths-config", str(folder / "paths.yaml")]
    if own_files and (comfyui := bootstrap.find_comfyui()):
        paths["custom_nodes"] = str(comfyui / "custom_nodes")
        # An installed copy of this pack would register the same operators a second time.
        others = [entry.name for entry in (comfyui / "custom_nodes").iterdir() if not _is_this_pack(entry)]
        flags += ["--models-directory", str(comfyui / "models"), "--input-directory", str(comfyui / "input")]
        flags += ["--disable-all-custom-nodes", "--whitelist-custom-nodes", pack.name, "w8a8-checkout", *others]
    (folder / "paths.yaml").write_text(json.dumps({"demo": paths}, ensure_ascii=False), encoding="utf-8")
    return Server(folder, flags)


def _is_this_pack(folder: Path) -> bool:
    project = folder / "pyproject.toml"
    return project.is_file() and b'name = "comfyui-w8a8"' in project.read_bytes()


def loaded_models(workflow: Workflow, definitions: Definitions) -> list[list]:
    """The MODEL links that start at a loader, which is any node that takes no MODEL itself."""
    for node_id, node in workflow.items():
        if node["class_type"] not in definitions:
            raise WorkflowError(f"node {node_id} is a {node['class_type']}, which this ComfyUI does not have")

    def is_model(value: Any) -> bool:
        if not is_link(value) or value[0] not in workflow:
            return False
        return definitions[workflow[value[0]]["class_type"]]["output"][value[1] : value[1] + 1] == ["MODEL"]

    used = {tuple(value) for node in workflow.values() for value in node["inputs"].values() if is_model(value)}
    loaded = [list(link) for link in sorted(used) if not any(map(is_model, workflow[link[0]]["inputs"].values()))]
    if not loaded:
        raise WorkflowError("the workflow loads no MODEL, so there is nothing to quantize")
    return loaded


def measure(server: Server, workflow: Workflow, options: dict[str, str] | None) -> sheet.Run:
    """Runs the workflow as it is, or with W8A8Patch and these options behind each loader."""
    graph = Graph(server.json("/object_info"), copy.deepcopy(workflow))
    sizes, reports = [], []
    for model in loaded_models(workflow, graph.definitions):
        if options is not None:
            patched = graph.add("W8A8Patch", model=model, **options)
            for inputs in (graph.nodes[node_id]["inputs"] for node_id in workflow):
                inputs.update({name: patched for name, value in inputs.items() if value == model})
            reports.append(graph.add("PreviewAny", source=output(patched, 1))[0])
            model = patched
        sizes.append(graph.add("DemoModelSize", model=model)[0])

    # Another seed first, so that loading, converting and compiling are not timed, and the sampler is not cached.
    other_seeds = _with_other_seeds(graph.nodes)
    if other_seeds != graph.nodes:
        server.run(other_seeds)
    else:
        print("The workflow has no seed input, so its time includes loading and compiling.")
    result = server.run(graph.nodes)
    for node_id in reports:
        print(*result.outputs[node_id]["text"], end="\n\n")
    files = [file for node_id in sorted(workflow) for file in result.outputs.get(node_id, {}).get("images", [])]
    pictures = [
        frame.convert("RGB")
        for file in files
        if file["filename"].lower().endswith(PICTURE_SUFFIXES) and file["type"] != "input"
        for frame in ImageSequence.Iterator(Image.open(io.BytesIO(server.download(file))))
    ]
    if not pictures:
        raise WorkflowError("the workflow makes no picture. Add a Save Image or Preview Image node.")
    weight_bytes = sum(result.outputs[node_id]["bytes"][0] for node_id in sizes)
    return sheet.Run("Original" if options is None else "W8A8", pictures, weight_bytes, result.seconds)


def _with_other_seeds(workflow: Workflow) -> Workflow:
    workflow = copy.deepcopy(workflow)
    for inputs in (node["inputs"] for node in workflow.values()):
        for name, value in inputs.items():
            if name in ("seed", "noise_seed"):  # a linked seed is replaced by a number
                inputs[name] = value ^ 1 if isinstance(value, int) else 0x5EED
    return workflow


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev demo", description=__doc__)
    parser.add_argument("workflow", nargs="?", type=Path, help="your own, in API format, with files from COMFYUI_PATH")
    parser.add_argument("--backend", default="auto", help="the node's backend (default: %(default)s)")
    parser.add_argument("--scheme", default="int8_convrot", help="the node's scheme (default: %(default)s)")
    parser.add_argument("--output", type=Path, default=HERE / "output" / "comparison.png", help="the PNG to write")
    args = parser.parse_args()
    try:
        workflow = read_workflow(args.workflow or HERE / "workflow.json")
        args.output.parent.mkdir(parents=True, exist_ok=True)
        print("Starting ComfyUI...", flush=True)
        with tempfile.TemporaryDirectory() as folder, prepare(Path(folder), bool(args.workflow)) as server:
            if "W8A8Patch" not in server.json("/object_info"):
                raise WorkflowError(f"ComfyUI could not load the pack:\n{server.log[-4000:]}")
            device = server.json("/system_stats")["devices"][0]["name"].partition(" : ")[0]
            quantized = measure(server, workflow, {"backend": args.backend, "scheme": args.scheme})
            original = measure(server, workflow, None)
        footer = f"PSNR {sheet.psnr(original, quantized):.1f} dB, same seed, on {device}"
        sheet.draw([original, quantized], footer).save(args.output, "PNG")
    except (RuntimeError, OSError) as error:
        print(f"demo: {error}", file=sys.stderr)
        return 1
    print(original.caption, quantized.caption, footer, f"Wrote {args.output}", sep="\n")
    if not args.workflow:
        print("This model is far too small to run faster in INT8; docs/performance.md has full-size figures.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
