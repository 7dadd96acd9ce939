"""The files in which a client commits a private message before sending it.

The checkpoint is written first, then the ledger, and only then is the message sent. After a restart the client sends
the committed message again, because a second draw of noise would be a release that the ledger does not count.
"""

from pathlib import Path

from sser_hpc.errors import UserError
from sser_hpc.privacy.accounting import Ledger
from sser_hpc.privacy.ledger_files import read_ledger, write_ledger
from sser_hpc.workspace import paths

LOST_RELEASE_MESSAGE = (
    "a checkpoint is damaged or missing, and recomputing messages that were sent would exceed the privacy budget. "
    "To start a new run, change `name` and `seed` (or `grid.seeds`); its ε adds to what this one has spent."
)
# A process on a frozen node can continue after its job was requeued. It must not replace a message that was sent.
SUPERSEDED_MESSAGE = "a later attempt of this run has already committed this message, so this process stops."


class ReleaseLog:
    """The checkpoint and the ledger file of the client `client_index` in `run_directory`."""

    def __init__(self, run_directory: Path, client_index: int) -> None:
        self.checkpoint_path = paths.get_client_checkpoint_file(run_directory, client_index)
        self.ledger_path = paths.get_ledger_file(run_directory, client_index)

    def has_releases(self) -> bool:
        """Return whether a private message may have been sent."""
        return self.ledger_path.exists()

    def check_unreleased(self, ledger: Ledger) -> None:
        """Raise UserError if the stored ledger already counts all steps of `ledger`, the one about to be committed."""
        stored_ledger = read_ledger(self.ledger_path)
        if stored_ledger and stored_ledger["steps"] >= ledger.steps:
            raise UserError(SUPERSEDED_MESSAGE)

    def write_ledger(self, ledger: Ledger) -> None:
        """Write `ledger` durably. The checkpoint of the messages that it counts must already be durable."""
        write_ledger(self.ledger_path, ledger)
