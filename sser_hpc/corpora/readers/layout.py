"""Reading a corpus whose paths give each clip's speaker and label."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from sser_hpc.corpora.clips import Clip, Corpus, ExcludedClip
from sser_hpc.corpora.readers.base import CorpusReader, Download, ReadRequest
from sser_hpc.corpora.readers.directories import find_corpus_directory
from sser_hpc.errors import UserError
from sser_hpc.reasons import ExclusionCode, ExclusionReason

# Where a take comes in several formats, the earliest here is used.
AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".aiff", ".aif", ".aifc", ".au", ".caf", ".sph", ".w64", ".avi", ".ogg", ".oga", ".opus"),
    *(".m4a", ".aac", ".mp3", ".mp2", ".wma", ".amr", ".mka"),
    *(".mp4", ".m4v", ".mkv", ".mov", ".webm", ".flv", ".wmv", ".3gp", ".mpg", ".mpeg"),
)


@dataclass(frozen=True)
class Take:
    """The fields parsed from a recording's path. `take_id` distinguishes one speaker's takes of one emotion."""

    speaker: str
    label: str
    take_id: str
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.speaker, self.label, self.take_id


@dataclass(frozen=True)
class Layout:
    """A corpus's path convention.

    Attributes:
        parse: Takes a lower-case path within the corpus, without its suffix. Returns a take, a reason to exclude the
            file, or None if the path does not fit the layout.
        classes: The published classes.
        example: A path that fits, for error messages.
        spellings: The corpus's names, in lower case and without punctuation.
    """

    parse: Callable[[str], Take | ExclusionReason | None]
    classes: list[str]
    example: str
    spellings: tuple[str, ...]

    def matches(self, text: str) -> bool:
        """Return whether `text`, a reference or a directory name, spells this corpus's name."""
        return re.sub(r"[^a-z0-9]", "", text.lower()) in self.spellings

    def read(self, request: ReadRequest) -> Corpus:
        """List the clips of the corpus `request.name` at `request.path`, or else under `request.root`."""
        name = request.name
        directory = request.path or find_corpus_directory(name, request.require_root(), self.matches)
        clips: dict[tuple[str, str, str], Clip] = {}
        excluded_clips = []
        for _, _, path in sorted(find_audio_files(directory)):
            take = self.parse(path[len(str(directory)) + 1 : path.rfind(".")].lower())
            if take is None:
                text = f"its path is not like {self.example}"
                excluded_clips.append(ExcludedClip(name, path, text, ExclusionCode.UNRECOGNIZED_PATH))
            elif isinstance(take, ExclusionReason):
                excluded_clips.append(ExcludedClip(name, path, take.text, take.code))
            elif take.label not in self.classes:
                text = f"`{take.label}` is not an emotion of this corpus"
                excluded_clips.append(ExcludedClip(name, path, text, ExclusionCode.UNKNOWN_LABEL))
            elif first_clip := clips.get(take.identity):
                excluded_clips.append(
                    ExcludedClip(name, path, f"another copy of {first_clip.path}", ExclusionCode.DUPLICATE_FILE)
                )
            else:
                clips[take.identity] = Clip(name, path, take.speaker, take.label, metadata=take.metadata)
        if not clips:
            raise UserError(f"Corpus `{name}`: {directory} has no audio laid out like {self.example}.")
        return Corpus(name, list(clips.values()), self.classes, excluded_clips)


def create_layout_reader(
    layout: Layout, *, download: Download | None = None, download_instructions: str = ""
) -> CorpusReader:
    """Return the reader of `layout`, with its `download` or else its `download_instructions`."""
    return CorpusReader(
        read=layout.read,
        matches=layout.matches,
        recognizes=lambda path: path.is_dir() and layout.matches(path.name),
        download=download,
        download_instructions=download_instructions,
        layout=layout,
    )


def find_audio_files(directory: Path) -> Iterator[tuple[int, int, str]]:
    """Yield the format rank, depth and path of each audio file under `directory`."""

    def raise_user_error(error: OSError) -> None:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.")

    visited_paths = set()
    for parent, subdirectories, names in os.walk(directory, onerror=raise_user_error, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited_paths:
            subdirectories.clear()
            continue
        visited_paths.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith((".", "__MACOSX")))
        for name in names:
            suffix = name[name.rfind(".") :].lower()
            if suffix in AUDIO_SUFFIXES and not name.startswith("."):
                yield AUDIO_SUFFIXES.index(suffix), parent.count("/"), f"{parent}/{name}"


def list_audio_files(directory: Path) -> list[str]:
    """Return the sorted paths of the audio files under `directory`. Raise UserError if there is none."""
    files = sorted(file for _, _, file in find_audio_files(directory))
    if not files:
        raise UserError(f"The directory {directory} contains no audio files.")
    return files
