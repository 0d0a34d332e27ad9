"""Whatever a graph did before, a model computes what it would if it were built afresh and used at once.

Set W8A8_TEST_GRAPHS to the number of random graphs to try.
"""

import contextlib
import functools
import os
import random

import comfy.model_management
import comfy.sd
import pytest
import safetensors.torch
import torch
from comfy_extras.nodes_model_merging import ModelMergeSimple

from support import files, models
from support.adapters import QKV, adapter, noise
from support.patching import layers, loading_by_hand, patch, sample, sample_with_hook, vram_budget, with_lora

folder = pytest.fixture(files.folder)

SINGLE = "diffusion_model.single_blocks.0.linear1"
OPTIONS = (
    {},
    {"fuse_blocks": False, "exclude": "single_blocks"},
    {"fuse_blocks": False, "scheme": "int4_weight"},
    {"fuse_blocks": False, "scheme": "fp8_dynamic"},
    {"fuse_blocks": False, "backend": "sparse", "sparse_min_k": 0},
)
ADAPTERS = ("lora", "dora", "lokr", "diff", "single block", "float layer", "unfit")
HOOKS = ("lora", "lokr", "single block")


def lora_file(kind):
    def factors(name, rows, columns):
        up, down = noise(rows, 4, seed=1, size=0.1), noise(4, columns, seed=2, size=0.1)
        return {f"{name}.lora_up.weight": up, f"{name}.lora_down.weight": down}

    others = {
        "single block": (SINGLE, 1792, 256),
        "float layer": ("diffusion_model.final_layer.linear", 64, 256),
        "unfit": (QKV, 96, 32),
    }
    return factors(*others[kind]) if kind in others else adapter(kind)


@functools.cache
def weights(seed):
    return models.state_dict("flux", torch.float32, seed, depth_single_blocks=1)


def build(recipe, folder, built):
    """A recipe is a node's name, its inputs' recipes and its settings. `built` stands for ComfyUI's node cache."""
    if recipe not in built:
        node, inputs, *settings = recipe
        built[recipe] = NODES[node](folder, *(build(part, folder, built) for part in inputs), *settings)
    return built[recipe]


NODES = {
    "load": lambda _, seed: comfy.sd.load_diffusion_model_state_dict(
        {key: value.clone() for key, value in weights(seed).items()}, {"dtype": torch.float32}
    ),
    "patch": lambda _, model, choice: patch(model, **OPTIONS[choice]),
    "lora": lambda _, model, kind, strength: with_lora(model, lora_file(kind), strength),
    "merge": lambda _, first, second, ratio: ModelMergeSimple().merge(first, second, ratio)[0],
    "clone": lambda _, model: model.clone(),
    "rebuild": lambda _, model: model.clone(force_deepcopy=True),
    "save and load": lambda folder, model: folder.load(folder.save(model), fuse_blocks=False)[0],
}


def use(model, how, folder):
    if how == "save":
        return safetensors.torch.load_file(folder.save(model))
    return {"latent": sample(model, steps=1) if how == "sample" else sample_with_hook(model, lora_file(how))}


def new_recipe(rng, built):
    recipe = rng.choice([*built, *list(built)[-2:] * 3])
    own = ("rebuild", "save and load") if layers(built[recipe]) else ("patch",) * 4
    node = rng.choice(("lora", "lora", "lora", "merge", "clone", *own))
    if node == "merge":
        return node, (recipe, rng.choice(list(built))), rng.choice((0.3, 1.0))
    settings = {"lora": (rng.choice(ADAPTERS), rng.choice((1.0, -0.5))), "patch": (rng.randrange(len(OPTIONS)),)}
    return node, (recipe,), *settings.get(node, ())


def disturb(rng, model, how):
    """Something that happens to memory between or during uses."""
    event = rng.choice(("nothing", "nothing", "unload", "by hand", "part", "budget"))
    # Once a float layer is offloaded, ComfyUI applies hooks before its other patches, and a GPU rounds otherwise.
    float_hook = how in HOOKS and (SINGLE if how == "single block" else QKV) not in layers(model)
    if event in ("part", "budget") and (float_hook or torch.cuda.is_available()):
        event = "nothing"
    if event == "unload":
        comfy.model_management.unload_all_models()
    elif event == "part":
        model.partially_unload(model.offload_device, model.model_size() // 2)
    elif event == "budget":
        return vram_budget(model.model_size() // 2)
    return loading_by_hand("partially_load") if event == "by hand" else contextlib.nullcontext()


@pytest.mark.parametrize("seed", range(int(os.environ.get("W8A8_TEST_GRAPHS", "3"))))
def test_a_random_graph_equals_a_fresh_build(seed, folder):
    rng, built, seen = random.Random(seed), {}, []
    build(("load", (), 1), folder, built)
    build(("patch", (("load", (), 0),), rng.randrange(len(OPTIONS))), folder, built)
    for _ in range(10):
        build(new_recipe(rng, built), folder, built)
        recipe = rng.choice([*built, *list(built)[-2:] * 3])
        how = rng.choice(("sample",) * 5 + (rng.choice(HOOKS), "save" if layers(built[recipe]) else "sample"))
        with disturb(rng, built[recipe], how):
            seen.append((recipe, how, use(built[recipe], how, folder)))
    for recipe, how, result in seen:
        comfy.model_management.unload_all_models()
        cache = {}
        expected = use(build(recipe, folder, cache), how, folder)
        assert result.keys() == expected.keys()
        differing = [key for key, value in result.items() if not torch.equal(value.float(), expected[key].float())]
        assert not differing, f"{how} of {recipe}"
