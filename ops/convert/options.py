"""The options shared by the nodes, the Python API and the command line, checked once."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any

from ...kernels.weight_only.table import bnb_import_obstacle
from ..calibration import Calibration
from ..schemes import SCHEMES
from ..schemes.weight_only import GROUP_SIZES, GROUPED
from .globs import parse_exclude, parse_overrides

BACKENDS = ("auto", "tc", "sparse", "int_mm", "dequant", "bnb")
SITU_MODES = ("fused", "separate", "off")
FLOAT = "float"
GROUP_CHOICES = ("auto", *GROUP_SIZES)


def _one_of(option: str, value: object, allowed: Collection[str]) -> str:
    word = str(value).strip().lower()
    if word not in allowed:
        raise ValueError(f"Unknown {option}: {value!r}. Use one of: {', '.join(allowed)}.")
    return word


def _override(glob: str, text: object) -> str:
    """`float`, a scheme, or a scheme with its group size, as in `int4_weight:64`."""
    name, colon, size = str(text).partition(":")
    scheme = _one_of(f"scheme in overrides, for {glob!r}", name, (*SCHEMES, FLOAT))
    if not colon:
        return scheme
    if scheme not in GROUPED:
        raise ValueError(f"overrides, for {glob!r}: only {' and '.join(GROUPED)} take a group size, not {scheme}.")
    return f"{scheme}:{_one_of(f'group size in overrides, for {glob!r}', size, GROUP_SIZES)}"


@dataclass(frozen=True)
class Options:
    """Build with `Options.of`, which accepts what people type."""

    backend: str = "auto"
    scheme: str = "int8_convrot"
    sparse_min_k: int = 640
    situ: str = "fused"
    min_features: int = 128
    exclude: tuple[str, ...] = ()
    overrides: tuple[tuple[str, str], ...] = ()
    calibration: Calibration | None = None
    sparse_fraction: float = 1.0
    fuse_blocks: bool = True
    sparse_rank: int = 32
    quality_target: float = 0.0
    group_size: str = "auto"
    replay: bool = True

    @classmethod
    def of(cls, **given: Any) -> Options:
        """Raises ValueError, naming the option, for anything unknown or meaningless."""
        known = [field.name for field in fields(cls)]
        for name in given:
            if name not in known:
                raise ValueError(f"Unknown option: {name!r}. The options are: {', '.join(known)}.")
        for name, allowed in (("backend", BACKENDS), ("scheme", SCHEMES), ("situ", SITU_MODES)):
            if name in given:
                given[name] = _one_of(name, given[name], allowed)
        given["exclude"] = parse_exclude(given.get("exclude"))
        given["group_size"] = _one_of("group_size", given.get("group_size", "auto"), GROUP_CHOICES)
        given["overrides"] = tuple((glob, _override(glob, to)) for glob, to in parse_overrides(given.get("overrides")))
        return cls(**given)

    def __post_init__(self) -> None:
        for name in ("sparse_min_k", "min_features", "sparse_rank"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int) or value < 0:
                raise ValueError(f"{name} must be a whole number, 0 or more, not {value!r}.")
        if not isinstance(self.sparse_fraction, int | float) or not 0 <= self.sparse_fraction <= 1:
            raise ValueError(f"sparse_fraction must be between 0 and 1, not {self.sparse_fraction!r}.")
        if not isinstance(self.quality_target, int | float) or not 0 <= self.quality_target <= 100:
            raise ValueError(f"quality_target must be between 0 (off) and 100 dB, not {self.quality_target!r}.")
        if not isinstance(self.calibration, Calibration | None):
            kind = type(self.calibration).__name__
            raise ValueError(f"calibration must come from W8A8 Calibrate or calibrate(), not be a {kind}.")
        if self.quality_target and self.calibration is None:
            raise ValueError("quality_target needs a calibration: connect W8A8 Calibrate, or set it to 0.")
        usable = ("auto", *SCHEMES[self.scheme].backends)
        if self.backend not in usable:
            raise ValueError(
                f"backend {self.backend!r} cannot run scheme {self.scheme!r}. "
                f"Choose another scheme, or one of these backends: {', '.join(usable)}."
            )
        if self.backend == "bnb" and (obstacle := bnb_import_obstacle()):
            raise ValueError(f"backend 'bnb': {obstacle}.")


def idle_options(options: Options, given: Collection[str] = ()) -> list[str]:
    """Warnings for options that were set and do nothing. Not for the nodes, where a widget keeps its last value.

    `given` has the names that the caller wrote out, since the switches of the nodes are on by default.
    """
    schemes = {scheme.partition(":")[0] for scheme in (options.scheme, *dict(options.overrides).values())}
    idle: dict[str, str] = {}
    if options.backend != "sparse":
        idle |= dict.fromkeys(("sparse_min_k", "sparse_fraction", "sparse_rank"), "unless backend is sparse")
    elif options.calibration is None:
        idle["sparse_rank"] = "without a calibration"
    if schemes.isdisjoint(GROUPED):
        idle["group_size"] = f"unless a scheme is {' or '.join(GROUPED)}"
    idle = {name: when for name, when in idle.items() if getattr(options, name) != getattr(Options, name)}
    idle |= {name: "outside ComfyUI" for name in ("fuse_blocks", "replay") if name in given and getattr(options, name)}
    return [f"{name} does nothing {when}." for name, when in idle.items()]
