"""`hlofuse targets`."""

from __future__ import annotations

from typing import Any

from ..platforms.platform import Feature, Platform
from ..platforms.targets import ALIASES, TARGETS, find_platform, host, missing_instructions
from .console import print_json, print_result
from .flags import JsonFlag


def _describe(platform: Platform) -> dict[str, Any]:
    aliases = ["auto"] if find_platform("auto").name == platform.name else []
    return {
        "name": platform.name,
        "arch": platform.arch,
        "runs_here": not platform.is_gpu and not missing_instructions(platform),
        "features": [feature.label for feature in platform.features],
        "aliases": aliases + [alias for alias, name in ALIASES.items() if name == platform.name],
        "vector_bytes": platform.vector_bytes,
        "subgroup_size": platform.subgroup_size,
        "shared_memory_bytes": platform.shared_memory_bytes,
    }


def targets_command(as_json: JsonFlag = False) -> None:
    """List the targets and their feature flags."""
    targets = [_describe(platform) for platform in (host(), *TARGETS.values())]
    if as_json:
        print_json({"targets": targets, "features": [feature.label for feature in Feature]})
        return
    rows = [("TARGET", "ARCH", "HERE", "FEATURES", "ALIASES")]
    for target in targets:
        features, aliases = (" ".join(target[key]) or "-" for key in ("features", "aliases"))
        here = "runs" if target["runs_here"] else "builds"
        rows.append((target["name"], target["arch"], here, features, aliases))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print_result("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
