"""The W8A8SaveCalibration and W8A8LoadCalibration nodes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io, ui

from ..ops.checkpoint.calibration import load_calibration, save_calibration
from ..ops.convert.report import format_bytes
from ..ops.text import printable_lines
from .host.written import files_lost, output_path, remember_file
from .options import CATEGORY, Calibration

_FOLDER = "w8a8_calibrations"


def _register_folders() -> None:
    for root in (folder_paths.models_dir, folder_paths.get_output_directory()):
        folder_paths.add_model_folder_path(_FOLDER, str(Path(root, _FOLDER)))


def _file(name: str) -> Path:
    return Path(folder_paths.get_full_path_or_raise(_FOLDER, name))


class W8A8SaveCalibration(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W8A8SaveCalibration",
            display_name="W8A8 Save Calibration",
            category=CATEGORY,
            description="Saves a calibration, for W8A8 Load Calibration and for the w8a8 command.",
            is_output_node=True,
            inputs=[
                Calibration.Input("calibration", tooltip="From W8A8 Calibrate or W8A8 Calibrate Text Encoder."),
                io.String.Input(
                    "filename_prefix",
                    default=f"{_FOLDER}/W8A8",
                    tooltip="The start of the file's name, under the output folder. W8A8 Load Calibration lists the "
                    f"files that are in output/{_FOLDER}.",
                ),
            ],
            outputs=[],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> int:
        return files_lost()

    @classmethod
    def execute(cls, calibration: Any, filename_prefix: str) -> io.NodeOutput:
        path = output_path(filename_prefix)
        save_calibration(calibration, path)
        remember_file(path)
        lines = [f"Wrote {path} ({format_bytes(path.stat().st_size)})."]
        if not path.is_relative_to(Path(folder_paths.get_output_directory(), _FOLDER)):
            lines.insert(0, f"Warning: W8A8 Load Calibration will not list it until you move it to models/{_FOLDER}.")
        return io.NodeOutput(ui=ui.PreviewText(printable_lines(lines)))


class W8A8LoadCalibration(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        _register_folders()
        return io.Schema(
            node_id="W8A8LoadCalibration",
            display_name="W8A8 Load Calibration",
            category=CATEGORY,
            description="Opens a saved calibration, so that the float model need not be sampled again.",
            has_intermediate_output=True,
            inputs=[
                io.Combo.Input(
                    "calibration_name",
                    options=[name for name in folder_paths.get_filename_list(_FOLDER) if name.endswith(".safetensors")],
                    tooltip=f"A file in models/{_FOLDER} or output/{_FOLDER}.",
                )
            ],
            outputs=[
                Calibration.Output(display_name="calibration", tooltip="For the calibration input of a W8A8 node."),
                io.String.Output("report", display_name="report", tooltip="What the file holds."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, calibration_name: str | None = None) -> int:
        """A file that is deleted and saved again gets the same name. ComfyUI passes None for a wired input."""
        return _file(calibration_name).stat().st_mtime_ns if calibration_name else 0

    @classmethod
    def execute(cls, calibration_name: str) -> io.NodeOutput:
        calibration = load_calibration(_file(calibration_name))
        return io.NodeOutput(calibration, str(calibration), ui=ui.PreviewText(str(calibration)))
