"""Writes files so that a failure leaves what was there before."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from ..hlo.errors import InputError


@contextlib.contextmanager
def errors_of_writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


def output_path(name: str) -> Path:
    if name in ("", "-"):  # Path would take the first for the current folder.
        raise InputError(f"-o takes a path, not {name!r}")
    return Path(name)


@contextlib.contextmanager
def _staging_folder(parent: Path) -> Iterator[Path]:
    """Beside the destination, since a rename cannot cross file systems."""
    with tempfile.TemporaryDirectory(dir=parent, prefix=".hlofuse-") as name:
        yield Path(name)


@contextlib.contextmanager
def replacing_file(path: Path) -> Iterator[BinaryIO]:
    """A stream whose content becomes the file at `path`, all at once, if the block ends without error."""
    with errors_of_writing(path):
        if path.exists() and not path.is_file():  # A device or a pipe must stay what it is.
            with path.open("wb") as stream:
                yield stream
            return
        destination = Path(os.path.realpath(path))
        with _staging_folder(destination.parent) as staging:
            with (staging / "new").open("wb") as stream:
                yield stream
            if destination.exists():
                shutil.copymode(destination, staging / "new")
            os.replace(staging / "new", destination)


def replace_files(folder: Path, files: Mapping[str, bytes], stale: Iterable[str]) -> None:
    """Writes `files` into the folder, in order, and deletes the `stale` ones: all of it, or none."""
    with errors_of_writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name in files:
            if (folder / name).is_dir():
                raise InputError(f"cannot write {folder / name}: it is a folder")
        outgoing = [name for name in {*files, *stale} if (folder / name).is_file()]
        with _staging_folder(folder) as new, _staging_folder(folder) as old:
            for name, content in files.items():
                (new / name).write_bytes(content)
            _rename_all(
                [(folder / name, old / name) for name in sorted(outgoing)]
                + [(new / name, folder / name) for name in files]
            )


def _rename_all(moves: Iterable[tuple[Path, Path]]) -> None:
    begun: list[tuple[Path, Path]] = []
    try:
        for source, destination in moves:
            begun.append((source, destination))  # First, since Ctrl-C can come straight after a rename.
            os.replace(source, destination)
    except BaseException:
        for source, destination in reversed(begun):
            if not os.path.lexists(source):
                os.replace(destination, source)
        raise
