"""The privacy statement of a result, built from its clients' ledgers."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from sser_hpc.privacy.accounting import Ledger, Releases, compute_composed_epsilon
from sser_hpc.privacy.ledger_files import read_ledger
from sser_hpc.workspace import paths

_HELD_OUT_CLIPS = "validation, test, target and public clips, with their speaker ids, predictions and scores"
_SITES = "the list of sites, if they are the clients"
_OTHER_EXPERIMENTS = "other experiments on the same clips, and choices made by looking at results"
_NOT_COVERED = [
    _HELD_OUT_CLIPS,
    "the training speakers' ids, which decide the speaker split",
    "which clips were left out as unusable or as copies",
    _SITES,
    _OTHER_EXPERIMENTS,
    "the rest of the workspace: results.json, features, checkpoints, logs and directory names",
]
_NOT_COVERED_FOR_SPEAKERS = [
    _HELD_OUT_CLIPS,
    "one person under two speaker ids, and audio that two speakers share",
    "whether a run is refused or fails, and its error message",
    _SITES,
    _OTHER_EXPERIMENTS,
    "the rest of the workspace: features, checkpoints, logs, timings and lists of excluded clips",
]
_RELEASE_KEYS = ("noise_multiplier", "sample_rate", "steps", "allowed_steps")


def read_ledgers(run_directory: Path) -> dict[int, dict[str, Any]]:
    """Return the ledgers in `run_directory` by client index. Raise `ValueError` if one is corrupt.

    A client that has sent nothing has no ledger.
    """
    return {index: read_ledger(path) for index, path in paths.find_ledger_files(run_directory).items()}


def get_message_releases(releases: Releases, share_count: int) -> Releases:
    """Return the `releases` of a sum whose noise has `share_count` shares, as one client's messages alone make them."""
    noise_multiplier, sample_rate, step_count = releases
    return noise_multiplier / math.sqrt(share_count), sample_rate, step_count


def describe_scope(unit: str, noise_shares: Iterable[tuple[int, int | None]], message_epsilon: float) -> dict[str, Any]:
    """Return the fields of a statement for `unit` that say against whom it holds, and what it does not cover.

    Args:
        unit: The protected unit.
        noise_shares: The `share_count` and `colluding_clients` of each ledger.
        message_epsilon: The ε against a server that reads single messages.
    """
    not_covered = list(_NOT_COVERED_FOR_SPEAKERS if unit == "speaker" else _NOT_COVERED)
    secure_shares = [(share_count, colluding) for share_count, colluding in noise_shares if colluding is not None]
    if not secure_shares:
        return {"not_covered": not_covered}
    # Where each client adds the whole noise, ε holds for any number of colluding clients.
    collusion_limits = [colluding for share_count, colluding in secure_shares if share_count > 1]
    colluding_clients = min(collusion_limits, default=max(colluding for _, colluding in secure_shares))
    if collusion_limits:
        not_covered.append(
            f"a server that can read one client's message, or that knows the noise of more than {colluding_clients} "
            f"of the clients: against it, ε = {message_epsilon:.3g}"
        )
    return {"colluding_clients": colluding_clients, "message_epsilon": message_epsilon, "not_covered": not_covered}


def build_privacy_statement(runs: Sequence[dict[int, dict[str, Any]]], unit: str, delta: float) -> dict[str, Any]:
    """Return the statement, for `unit` and `delta`, of the ledgers of `runs`, which have the same partition.

    Clients hold disjoint clips, so ε is the largest of theirs. It is the cost of `allowed_steps`, since whether a run
    stops earlier can depend on private outputs.
    """
    clients = []
    noise_shares = []
    message_epsilon = 0.0
    for client in sorted({client for ledgers in runs for client in ledgers}):
        client_ledgers = [Ledger(**ledgers[client]) for ledgers in runs if client in ledgers]
        entries = [{key: getattr(ledger, key) for key in _RELEASE_KEYS} for ledger in client_ledgers]
        releases = [(ledger.noise_multiplier, ledger.sample_rate, ledger.allowed_steps) for ledger in client_ledgers]
        message_releases = map(get_message_releases, releases, [ledger.share_count for ledger in client_ledgers])
        message_epsilon = max(message_epsilon, compute_composed_epsilon(message_releases, delta)[0])
        noise_shares += [(ledger.share_count, ledger.colluding_clients) for ledger in client_ledgers]
        epsilon, accountant = compute_composed_epsilon(releases, delta)
        release_fields = entries[0] if len(runs) == 1 else {"runs": entries}
        clients.append({"client": client, **release_fields, "epsilon": epsilon, "accountant": accountant})
    max_client = max(clients, key=lambda client: client["epsilon"], default={"epsilon": 0.0, "accountant": "prv"})
    return {
        "unit": unit,
        "epsilon": max_client["epsilon"],
        "delta": delta,
        "accountant": max_client["accountant"],
        "clients": clients,
        **describe_scope(unit, noise_shares, message_epsilon),
    }
