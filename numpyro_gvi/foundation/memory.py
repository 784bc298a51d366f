"""Refusing a result that could not be held, before any of it is computed."""

import math
import os
from typing import Any

import jax

from numpyro_gvi.errors import GVIError

# A result is copied once on its way to the user.
_COPIES = 2


def _capacity() -> float:
    """In bytes. Windows does not tell."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats.get("bytes_limit", math.inf)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf


def require_room(count: int, one_draw: Any) -> None:
    """For ``count`` draws, each of which has the shapes and types of the leaves of ``one_draw``."""
    leaves = jax.tree_util.tree_leaves_with_path(one_draw)
    sizes = {
        jax.tree_util.keystr(path[-1:], simple=True): leaf.size * leaf.dtype.itemsize for path, leaf in leaves
    }
    each, capacity = _COPIES * sum(sizes.values()), _capacity()
    if count * each > capacity:
        largest = max(sizes, key=sizes.__getitem__)
        raise GVIError(
            f"{count:,} draws{f' of {largest!r}' * bool(largest)} need {count * each / 1e9:,.0f} GB, and "
            f"this machine has {capacity / 1e9:,.0f}. Ask for at most {int(capacity / each / 2):,} draws, or "
            "pass fewer rows at a time."
        )
