"""One file of arrays and JSON, with no pickle. ``docs/reference/file-format.md`` gives the format."""

import json
import math
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_gvi.errors import GVIError

VERSION = 3
_INDEX = "index.json"

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Leaves:
    """The arrays of a pytree whose classes a file cannot hold."""

    arrays: list[Any]

    def like(self, model: Any, what: str) -> Any:
        """The arrays in the structure and the dtypes of ``model``."""
        wanted, structure = jax.tree.flatten(model)
        if [np.shape(leaf) for leaf in self.arrays] != [np.shape(leaf) for leaf in wanted]:
            raise GVIError(f"{what} was saved from another model, guide or optimiser: its shapes differ.")
        return jax.tree.unflatten(
            structure,
            [
                leaf if _is_key(leaf) else np.asarray(leaf, like.dtype)
                for leaf, like in zip(self.arrays, wanted, strict=True)
            ],
        )


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _encoded(value: Any, arrays: list[np.ndarray]) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is dict:
        return {"dict": [[_encoded(key, arrays), _encoded(item, arrays)] for key, item in value.items()]}
    if type(value) in (list, tuple):
        return {type(value).__name__: [_encoded(item, arrays) for item in value]}
    if _is_key(value):
        return {"key": [str(jax.random.key_impl(value)), _encoded(jax.random.key_data(value), arrays)]}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        # NumPy's format has no bfloat16.
        arrays.append(np.asarray(value, np.float32 if value.dtype.kind == "V" else None))
        return {"array": len(arrays) - 1}
    leaves = value.arrays if isinstance(value, Leaves) else jax.tree.leaves(value)
    if len(leaves) == 1 and leaves[0] is value:
        raise GVIError(f"A {type(value).__name__} cannot be saved: only arrays and pytrees of them can.")
    return {"leaves": [_encoded(leaf, arrays) for leaf in leaves]}


def _decoded(value: Any, arrays: list[np.ndarray]) -> Any:
    match value:
        case {"dict": items}:
            return {_decoded(key, arrays): _decoded(item, arrays) for key, item in items}
        case {"list": items}:
            return [_decoded(item, arrays) for item in items]
        case {"tuple": items}:
            return tuple(_decoded(item, arrays) for item in items)
        case {"leaves": items}:
            return Leaves([_decoded(item, arrays) for item in items])
        case {"key": [generator, words]}:
            return jax.random.wrap_key_data(_decoded(words, arrays), impl=generator)
        case {"array": index}:
            return arrays[index]
    return value


def _share_as(target: Path, draft: Path) -> None:
    """Give the draft the target's owners and permissions. A group that it cannot have gets none."""
    wanted = target.stat()
    if hasattr(os, "chown"):
        for owners in ((-1, wanted.st_gid), (wanted.st_uid, -1)):
            with suppress(OSError):
                os.chown(draft, *owners)
    # Some file systems have no permissions to set.
    with suppress(OSError):
        if draft.stat().st_gid == wanted.st_gid:
            shutil.copystat(target, draft)
        else:
            draft.chmod(wanted.st_mode & 0o707)


def write_archive(
    path: PathLike, kind: str, content: dict[str, Any], if_held: Callable[[OSError], None] | None = None
) -> None:
    """Write beside ``path`` and rename, so that a kill at any moment leaves the old file or the new.

    ``if_held`` takes the error of a rename that fails, as it does on Windows while a reader has the file.
    """
    arrays: list[np.ndarray] = []
    index = {"format": "numpyro_gvi", "kind": kind, "version": VERSION, "content": _encoded(content, arrays)}
    target = Path(os.path.realpath(path))
    draft, exists = target.with_name(f".{uuid.uuid4().hex}.partial"), target.exists()
    if exists and not target.is_file() and not target.is_dir():
        raise GVIError(f"Cannot write {os.fspath(path)!r}: it is a device or a pipe, not a file.")
    try:
        # Whoever opens the draft keeps it open, so it is ours alone until it has the target's group.
        mode = target.stat().st_mode & 0o600 if exists else 0o666
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
            if exists:
                _share_as(target, draft)
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_INDEX, json.dumps(index | {"arrays": len(arrays)}))
                for number, array in enumerate(arrays):
                    with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, (1, 0), allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        try:
            draft.replace(target)
        except OSError as error:
            if if_held is None:
                raise
            if_held(error)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        if draft.exists():
            draft.unlink()


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        if math.prod(shape) * dtype.itemsize > archive.getinfo(name).file_size:
            raise GVIError(f"it claims an array of shape {shape}, which is larger than the file.")
    with archive.open(name) as member:
        return np.lib.format.read_array(member, allow_pickle=False)


def _read(archive: zipfile.ZipFile, size: int, kind: str) -> dict[str, Any]:
    claimed = sum(member.file_size for member in archive.infolist())
    if claimed > size:
        raise GVIError(f"it claims to hold {claimed:,} bytes in {size:,}, but ours are never compressed.")
    # A damaged header can end an array early, and a member's checksum is tested only at its end.
    if damaged := archive.testzip():
        raise zipfile.BadZipFile(f"{damaged} fails its checksum")
    index = json.loads(archive.read(_INDEX)) if _INDEX in archive.namelist() else None
    if not isinstance(index, dict) or index.get("format") != "numpyro_gvi":
        raise GVIError("numpyro_gvi did not write it.")
    if index["version"] > VERSION:
        raise GVIError(
            f"its format has version {index['version']}, and this release reads up to {VERSION}. Upgrade "
            "numpyro_gvi."
        )
    if index["kind"] != kind:
        raise GVIError(f"it holds a {index['kind']}.")
    return _decoded(index["content"], [_read_array(archive, f"{i}.npy") for i in range(index["arrays"])])


def read_archive(path: PathLike, kind: str) -> dict[str, Any]:
    """The content that `write_archive` was given. No more memory is taken than the file's size."""
    refusal = f"Cannot read {os.fspath(path)!r} as a {kind}:"
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _read(archive, os.fstat(file.fileno()).st_size, kind)
        except GVIError as error:
            raise GVIError(f"{refusal} {error}") from None
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            OSError,
            LookupError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            raise GVIError(f"{refusal} it is truncated, damaged or not ours ({error}).") from error
