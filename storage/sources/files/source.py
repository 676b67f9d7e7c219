"""The `Source` protocol for files. The protocol's docstrings say what each method does."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import pyarrow as pa
from pydantic import ConfigDict, TypeAdapter

from ....quantization.errors import DataError
from ...filesystems import files
from ..options import InputOptions, Roles
from ..source import Batch, Source, Survey
from .aligned import AlignedFiles, side_files_of, with_aligned
from .discovery import find_files
from .format import file_errors
from .formats import format_reader
from .input_file import FilePiece, InputFile
from .packed import PackedFiles, add_fingerprints
from .reading import read_piece, survey
from .relocation import current_files, match_moved_files

_STORED_FILES = TypeAdapter(list[InputFile], config=ConfigDict(defer_build=True))


@dataclass
class FileSource(Source[InputFile]):
    """Files pinned by their size and version. Reading one that has changed since raises `DataError`."""

    kind: ClassVar[str] = "files"
    fragments: list[InputFile]
    options: InputOptions
    side_paths: dict[str, list[str]]
    """Where `survey` looks for the "id" and "label" files."""

    @classmethod
    def find(cls, paths: Sequence[str], options: InputOptions, output: str | None) -> Self:
        """List the files that `paths` name. See `find_files`."""
        return cls(find_files(paths, output), options, {role: [path] for role, path in options.side_files.items()})

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any], options: InputOptions) -> Self:
        return cls(_STORED_FILES.validate_python(plain["files"]), options, {})

    def to_plain(self) -> dict[str, Any]:
        return {"files": _STORED_FILES.dump_python(self.fragments, mode="json", by_alias=True, exclude_defaults=True)}

    def identity(self) -> list[Any]:
        side_files = [file for paths in self.side_paths.values() for file in find_files(paths)]
        return [(file.path, file.size, file.version) for file in (*self.fragments, *side_files)]

    def survey(self, roles: Roles) -> Survey[InputFile]:
        aligned = AlignedFiles(self.side_paths, self.options, roles)
        found = aligned.attach(survey(self.fragments, self.options, roles, aligned.paths))
        used = {piece.fragment.path for piece in found.pieces}
        for file in self.fragments:
            file.details.skipped = file.path not in used
        return found

    def cut(self, piece: FilePiece, parts: int) -> list[FilePiece]:
        return format_reader(piece.fragment.format).cut(piece, parts)

    def read(self, piece: FilePiece, schema: pa.Schema, batch_rows: int) -> Generator[Batch, None, None]:
        return read_piece(piece, schema, self.options, batch_rows, partial(with_aligned, piece, schema, self.options))

    def row_location(self, piece: FilePiece, row: int) -> str:
        file = piece.fragment
        with file_errors(file):
            return f"{file.path}, {format_reader(file.format).row_location(piece, row, self.options)}"

    def without_packed(self, runs: Mapping[str, Self], requested: InputOptions, roles: Roles) -> Self:
        return replace(self, fragments=PackedFiles(runs).new_files(self.fragments, requested, roles))

    def with_changes(self, runs: Mapping[str, Self], requested: InputOptions, roles: Roles) -> tuple[Self, list[str]]:
        packed = PackedFiles(runs)
        changed = packed.forget_changed(self.fragments)
        return replace(self, fragments=packed.new_files(self.fragments, requested, roles)), changed

    def check_duplicates(self, survey: Survey[InputFile], runs: Mapping[str, Self]) -> list[str]:
        with_rows = list({piece.fragment.path: piece.fragment for piece in survey.pieces if piece.rows != 0}.values())
        warnings = add_fingerprints(with_rows)
        PackedFiles(runs).refuse_copies(with_rows)
        return warnings

    @classmethod
    def reopen(
        cls, runs: Sequence[Self], roles: Roles, paths: Sequence[str], side_files: Mapping[str, str], output: str
    ) -> list[Self]:
        def side_paths(recorded: list[InputFile]) -> dict[str, list[str]]:
            # Not the run's options, which may be relative to another working directory.
            found = {role: side_files_of(recorded, getattr(roles, role)) for role in ("id", "label")}
            found |= {role: find_files([path]) for role, path in side_files.items()}
            return {role: [file.path for file in members] for role, members in found.items()}

        all_sides = side_paths([file for run in runs for file in run.fragments])
        if paths:
            not_rows = {path for members in all_sides.values() for path in members}
            found = [file for file in find_files(paths, output) if file.path not in not_rows]
            inputs = match_moved_files([run.fragments for run in runs], found, runs[-1].options)
        else:
            inputs = [current_files(run.fragments) for run in runs]
        for role, members in all_sides.items():
            if absent := [path for path in members if not files.is_file(path)]:
                raise DataError(f"{absent[0]}, which the job read, is absent. Give its place with --{role}-file.")
        if len(inputs) < len(runs):
            return [cls(inputs[0], runs[-1].options, all_sides)]
        return [cls(now, run.options, side_paths(run.fragments)) for now, run in zip(inputs, runs, strict=True)]
