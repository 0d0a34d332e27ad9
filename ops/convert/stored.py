"""Whether a layer that comes quantized keeps its codes. Making new ones rounds it a second time."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum, auto

from ..schemes import SCHEMES
from ..schemes.block import TILED
from .layers import LayerPlan, LayerSource
from .options import Options


class Keep(Enum):
    EVERYTHING = auto()  # no option changes a quantized file: its codes stay, and its float layers stay float
    UNLESS_ASKED = auto()  # codes stay unless the user names another scheme, or prunes
    IF_PLANNED = auto()  # codes stay only if they have the very format that the options give


def settle(source: LayerSource, plan: LayerPlan, options: Options, keep: Keep) -> LayerPlan:
    """The plan that the options give, changed for what the layer keeps."""
    stored, wanted = source.stored, plan.format
    if stored is None:
        stays = keep is Keep.EVERYTHING and wanted is not None
        return replace(plan, format=None, reason="as stored", as_stored=True) if stays else plan
    fmt = stored.format
    if stored.backend:
        return replace(plan, format=fmt, backend=stored.backend, reason=stored.if_kept, as_stored=True)
    if keep is Keep.UNLESS_ASKED:
        if wanted is None:
            return plan
        named = plan.overridden or options.scheme != Options.scheme
        kept = not (wanted.sparse or (named and wanted.scheme != fmt.scheme))
    else:
        kept = not source.info.obstacle and (keep is Keep.EVERYTHING or wanted == fmt)
    if not kept:
        return plan.because(stored.if_decoded)
    if options.scheme == TILED and fmt.scheme == "int8_block128":  # the same weights; only activations differ
        fmt = replace(fmt, scheme=TILED)
    backend = options.backend
    plan = replace(plan, format=fmt, backend=backend, reason=stored.if_kept, as_stored=True)
    runs = backend in ("auto", *SCHEMES[fmt.scheme].backends) and (fmt.sparse or backend != "sparse")
    return plan if runs else plan.because(f"not {backend}", backend="auto")
