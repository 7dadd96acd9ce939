from dataclasses import asdict

import numpy as np
import pytest

from sser_hpc.errors import UserError
from sser_hpc.federated.release_log import ReleaseLog
from sser_hpc.files import read_json, write_json
from sser_hpc.methods.private_head.releases import Sender
from sser_hpc.privacy.accounting import Ledger
from sser_hpc.privacy.guarantee import read_ledgers
from sser_hpc.privacy.randomness import Randomness


def test_a_sender_that_continues_after_its_replacement_draws_no_second_message(tmp_path):
    def create_sender():
        return Sender(0, Ledger(1.0, 1.0, 1e-5, allowed_steps=1, steps=1), tmp_path, Randomness())

    frozen_sender = create_sender()
    message = create_sender().release_statistic("sum", np.zeros(3), 1.0)
    with pytest.raises(UserError, match="already committed this message"):
        frozen_sender.release_statistic("sum", np.zeros(3), 1.0)
    assert create_sender().release_statistic("sum", np.zeros(3), 1.0).tolist() == message.tolist()


def test_a_ledger_is_read_with_or_without_its_format_and_a_newer_format_is_refused(tmp_path):
    ledger = Ledger(1.0, 1.0, 1e-5, allowed_steps=1, steps=1)
    ReleaseLog(tmp_path, 0).write_ledger(ledger)
    write_json(tmp_path / "ledger-1.json", asdict(ledger))
    assert read_json(tmp_path / "ledger-0.json")["format"] == 1
    assert read_ledgers(tmp_path) == {0: asdict(ledger), 1: asdict(ledger)}
    write_json(tmp_path / "ledger-1.json", {"format": 2})
    with pytest.raises(UserError, match=r"ledger-1\.json has format 2"):
        read_ledgers(tmp_path)
