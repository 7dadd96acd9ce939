"""The limits on a spec's size, and on what it expands to. Each is checked before the work that it bounds."""

from dataclasses import dataclass

from sser_hpc.errors import UserError

# Totals over a file, the files that it extends, and the overrides.
MAX_BYTES = 256 * 1024
MAX_FILES = 64
MAX_OVERRIDES = 1000
MAX_VALUES = 100_000  # keys and values, with YAML aliases expanded
MAX_EXPANDED_CHARACTERS = 4 * MAX_BYTES

MAX_DEPTH = 16  # of nested values, dotted keys and `extends` chains
MAX_MAGNITUDE = 1e100  # of a number, so that products of options do not overflow a float
MAX_RUNS = 20_000
MAX_SOURCES = 100
MAX_FOLDS = 1000
MAX_STEPS = 100_000_000  # a run lists the steps at which it reports or validates
MAX_CHECKS = 100_000
MAX_REPEATS = 1000  # of one trial
MAX_SEARCH_KEYS = 100
MAX_SEARCH_CHOICES = 1000  # over all keys
MAX_INVALID_PARAMETER_SETS = 10_000
MAX_SYNTHETIC_TAKES = 10_000  # speakers × takes
MAX_EXPANDED_BYTES = 128 * 2**20  # all runs' settings, as text
MAX_SPLIT_CLIPS = 20_000_000  # the clips of all distinct splits


@dataclass
class InputBudget:
    """The totals of the YAML that has been read for one spec or site profile. An `origin` starts an error message."""

    file_count: int = 0
    byte_count: int = 0
    value_count: int = 0
    character_count: int = 0

    def add_file(self, origin: str) -> None:
        """Count one read of a file. Raises UserError above MAX_FILES."""
        self.file_count += 1
        if self.file_count > MAX_FILES:
            raise UserError(f"{origin}: `extends` reads more than {MAX_FILES} files, counting each repetition.")

    def add_bytes(self, byte_count: int, origin: str) -> None:
        """Count `byte_count` bytes of input. Raises UserError above MAX_BYTES."""
        self.byte_count += byte_count
        if self.byte_count > MAX_BYTES:
            raise UserError(
                f"{origin}: the input is larger than {MAX_BYTES // 1024} KiB, counting `extends` and overrides."
            )

    def add_value(self, character_count: int, origin: str) -> None:
        """Count a key or value of `character_count` characters. Raises UserError above either limit."""
        self.value_count += 1
        self.character_count += character_count
        if self.value_count > MAX_VALUES or self.character_count > MAX_EXPANDED_CHARACTERS:
            raise UserError(
                f"{origin}: the input has more than {MAX_VALUES:,} keys and values or {MAX_EXPANDED_CHARACTERS:,} "
                "characters, with its YAML aliases expanded."
            )
