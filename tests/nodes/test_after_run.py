"""A node's lines about a sampling run. The browser tests follow them to the screen."""

import re

import comfy.model_management
import pytest

from comfyui_w8a8.nodes.host import after_run
from support import patching


def test_a_watch_sees_each_whole_run_of_a_later_clone(caplog):
    model, seen = patching.flux(), []

    def watch(patcher):
        seen.append(patcher)
        return lambda run: [f"{len(run.step_seconds)} steps seen"]

    assert after_run.Shown("text", model, "test").as_dict() == {"text": ("text",)}
    after_run.follow(model, "test", watch)
    assert len(after_run.Shown("text", model, "test").as_dict()["w8a8_token"]) == 1
    later = patching.patch(model)
    with caplog.at_level("INFO", "comfyui_w8a8"):
        patching.sample(later, steps=3)
        assert seen == [later] and "3 steps seen" in caplog.text
        assert re.search(r"[\d.]+ m?s a step, over 3 steps\. The first took", caplog.text)
        caplog.clear()
        later.set_model_unet_function_wrapper(
            lambda apply, call: (
                comfy.model_management.interrupt_current_processing()
                or apply(call["input"], call["timestep"], **call["c"])
            )
        )
        with pytest.raises(comfy.model_management.InterruptProcessingException):
            patching.sample(later)
    assert "steps" not in caplog.text
