"""Saved workflows store widget values by position."""

from comfy_api.latest import io

from comfyui_w8a8.nodes import options
from comfyui_w8a8.nodes.loader import W8A8Loader


def test_a_new_shared_option_goes_after_every_input_of_the_loader(monkeypatch):
    def names():
        return [item.id for item in W8A8Loader.define_schema().inputs]

    before, shared = names(), options._shared_inputs
    monkeypatch.setattr(options, "_shared_inputs", lambda: [*shared(), io.Boolean.Input("newer", optional=True)])
    assert before[before.index("group_size") + 1 :][:2] == ["requantize", "cache"]
    assert names() == [*before, "newer"]
