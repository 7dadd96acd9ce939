"""The federated method in one process, on features extracted once."""

import weakref

import dp_accounting
import numpy as np
import pytest
import torch

from sser_hpc.errors import UserError
from sser_hpc.features.items import get_degraded_entry_id, get_entry_id
from sser_hpc.federated import preprocessing
from sser_hpc.federated.aggregation import Aggregation
from sser_hpc.federated.partitioning import partition_clips
from sser_hpc.files import read_json
from sser_hpc.methods.fedemonet import training as federated
from sser_hpc.privacy.randomness import Randomness
from sser_hpc.training import checkpoints
from sser_hpc.training.local_trainer import LocalTrainer
from tests.federated.training_contexts import PRIVATE, load_tiny_spec, train_to_completion
from tests.training.captures import disable_garbage_collection, simulate_captures

CHECKPOINT_FILES = ["checkpoint-client-2.safetensors", "checkpoint-server.safetensors"]


def create_seeded_randomness(client):
    return Randomness(test_generator=np.random.default_rng(client))


def have_equal_tensors(result, other_result):
    return all(torch.equal(result.tensors[name], other_result.tensors[name]) for name in result.tensors)


@pytest.mark.parametrize("privacy", [[], [PRIVATE]], ids=["plain", "private"])
def test_fedprox_with_mu_zero_equals_fedavg(create_context, privacy):
    fedavg, _ = train_to_completion(create_context(*privacy, "federated.algorithm=fedavg"), create_seeded_randomness)
    fedprox, _ = train_to_completion(create_context(*privacy, "federated.mu=0"), create_seeded_randomness)
    assert have_equal_tensors(fedavg, fedprox)


@pytest.mark.parametrize("privacy", [[], [PRIVATE]], ids=["plain", "private"])
@pytest.mark.slow  # tests/training/test_local_step.py has the quick form
def test_a_larger_mu_reduces_drift(create_context, privacy):
    def measure_drift(mu):
        _, reports = train_to_completion(create_context(*privacy, f"federated.mu={mu}"), create_seeded_randomness)
        return np.mean([client["drift"] for report in reports for client in report])

    assert measure_drift(0) > measure_drift(3) > measure_drift(100)


def test_the_global_model_is_the_size_weighted_mean_of_what_clients_sent(create_context):
    context = create_context()
    training = federated.train(context)
    next(training)
    training.close()
    sent = [
        checkpoints.load_checkpoint(context.directory / f"checkpoint-client-{client}.safetensors")[0]["weights"]
        for client in range(5)
    ]
    assert train_to_completion(context)[0].details["execution"]["transport"] == "in_process"
    sizes = [len(clips) for clips in partition_clips(context.task.train, context.spec.federated, 0)]
    global_weights = checkpoints.load_checkpoint(context.directory / "checkpoint-server.safetensors")[0]["weights"]
    np.testing.assert_allclose(global_weights, np.average(torch.stack(sent), axis=0, weights=sizes), atol=1e-6)


def test_two_private_runs_with_one_seed_differ(create_context):
    assert not have_equal_tensors(
        train_to_completion(create_context(PRIVATE))[0], train_to_completion(create_context(PRIVATE))[0]
    )


def test_steps_counted_across_restarts_match_the_ledger_and_a_second_accountant(create_context, tmp_path, monkeypatch):
    batches = {}
    sent = []
    take_step = LocalTrainer.take_private_step
    aggregate_messages = Aggregation.aggregate

    def record_step(self, anchor, dp_sgd, labels, *inputs):
        batches.setdefault(dp_sgd.randomness.client, []).append((len(labels), dp_sgd.noise_multiplier))
        take_step(self, anchor, dp_sgd, labels, *inputs)

    def create_tagged_randomness(client):
        randomness = Randomness(test_generator=np.random.default_rng([client, len(sent)]))
        randomness.client = client
        return randomness

    def aggregate_with_crashes(aggregation, transport, get_message, *arguments):
        def record_message(client):
            message = get_message(client).clone()
            round_number = read_json(tmp_path / f"ledger-{client}.json")["steps"] // 4
            sent.append((round_number, client, message))
            if len(sent) in (3, 12):
                raise KeyboardInterrupt
            return sent[-1][2]

        aggregate_messages(aggregation, transport, record_message, *arguments)

    monkeypatch.setattr(LocalTrainer, "take_private_step", record_step)
    monkeypatch.setattr(Aggregation, "aggregate", aggregate_with_crashes)
    context = create_context(
        PRIVATE, "federated.augment=1", "federated.rounds=6", "federated.batch_size=2", run_directory=tmp_path
    )
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train_to_completion(context, create_tagged_randomness)
    details = train_to_completion(context, create_tagged_randomness)[0].details

    first_sent = {}
    assert len(sent) > 30
    assert all(
        torch.equal(first_sent.setdefault((round_number, client), weights), weights)
        for round_number, client, weights in sent
    )
    for client, statement in enumerate(details["privacy"]["clients"]):
        sizes, noises = zip(*batches[client], strict=True)
        rate = statement["sample_rate"]
        trial_count = len(sizes) * details["clients"][client]["clips"]
        assert (len(sizes), set(noises)) == (statement["steps"], {statement["noise_multiplier"]})
        assert abs(sum(sizes) - rate * trial_count) <= 4 * np.sqrt(trial_count * rate * (1 - rate))
        event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noises[0]))
        accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
        assert 2.85 < accountant.compose(event, len(sizes)).get_epsilon(1e-5) <= statement["epsilon"] <= 3


def test_the_client_unit_charges_each_round_once_and_adds_noise_for_twice_the_clip_norm(create_context):
    result, reports = train_to_completion(create_context("privacy={unit: client, noise_multiplier: 5, clip_norm: 0.1}"))
    weight_count = reports[0][0]["bytes_up"] / 4
    assert [client["drift"] for client in reports[0]] == pytest.approx([5 * 2 * 0.1 * weight_count**0.5] * 5, rel=0.02)
    assert {(client["steps"], client["sample_rate"]) for client in result.details["privacy"]["clients"]} == {(2, 1)}


def corrupt_checkpoint_after_round_two(context, file_name):
    training = federated.train(context)
    next(training)
    next(training)
    training.close()
    (context.directory / file_name).write_bytes(b"corrupt")


@pytest.mark.parametrize("file_name", CHECKPOINT_FILES)
@pytest.mark.slow
def test_a_plain_run_restarts_after_a_corrupt_checkpoint(create_context, file_name):
    context = create_context("federated.rounds=3")
    corrupt_checkpoint_after_round_two(context, file_name)
    expected, _ = train_to_completion(create_context("federated.rounds=3"))
    assert have_equal_tensors(train_to_completion(context)[0], expected)


@pytest.mark.parametrize("file_name", CHECKPOINT_FILES)
def test_a_private_run_refuses_to_restart_after_a_corrupt_checkpoint(create_context, file_name):
    context = create_context("federated.rounds=3", PRIVATE)
    corrupt_checkpoint_after_round_two(context, file_name)
    ledgers = [file.read_text() for file in sorted(context.directory.glob("ledger*"))]
    with pytest.raises(UserError, match="would exceed the privacy budget"):
        train_to_completion(context)
    assert [file.read_text() for file in sorted(context.directory.glob("ledger*"))] == ledgers


def test_noise_too_small_for_the_budget_is_refused_before_any_step(create_context):
    context = create_context("privacy={epsilon: 1, noise_multiplier: 0.7}")
    with pytest.raises(UserError, match=r"exceeds privacy\.epsilon = 1"):
        train_to_completion(context)
    assert not list(context.directory.iterdir())


def record_reads(patch, store):
    """Return a set to which the id of each entry that is read from `store` is added."""
    entry_ids = set()
    read = store.read

    def record_read(entry_id, name):
        entry_ids.add(entry_id)
        return read(entry_id, name)

    patch.setattr(store, "read", record_read)
    return entry_ids


def test_private_preprocessing_reads_only_public_clips(create_context, monkeypatch):
    context = create_context(PRIVATE, "federated.pso.fit=public", "data.public=synthetic-hall")
    partitions = partition_clips(context.task.train, context.spec.federated, 0)
    read_ids = record_reads(monkeypatch, context.store)
    preprocessing.fit_preprocessing(
        context.spec,
        context.store,
        partitions,
        context.task.public,
        federated.Transport(5),
        run_directory=context.directory,
        device=context.device,
    )
    assert read_ids == {clip.digest for clip in context.task.public}


def test_a_private_result_has_no_label_counts(create_context):
    context = create_context(PRIVATE, "federated.pso.fit=public", "data.public=synthetic-hall")
    partitions = partition_clips(context.task.train, context.spec.federated, 0)
    assert train_to_completion(context)[0].details["clients"] == [{"clips": len(clips)} for clips in partitions]


def test_a_task_reads_only_the_clips_and_copies_of_its_local_clients(create_context, monkeypatch):
    class SingleClientTransport(federated.Transport):
        def __init__(self, client_count):
            super().__init__(client_count)
            self.local_clients = [3]
            self.is_server = False

        def gather(self, get_tensor, **_):
            get_tensor(3)
            return iter(())

        def stack(self, get_tensor, template, **_):
            return torch.stack([get_tensor(3)] * self.client_count)

    context = create_context("federated.augment=1", "federated.degraded_copies=1", "federated.pso.fit=clients")
    monkeypatch.setattr(federated, "open_transport", lambda client_count, *_, **__: SingleClientTransport(client_count))
    read_ids = record_reads(monkeypatch, context.store)
    train_to_completion(context)
    client_clips = partition_clips(context.task.train, context.spec.federated, 0)[3]
    expected_ids = {get_entry_id(clip, copy_index) for clip in client_clips for copy_index in (0, 1)}
    assert read_ids == expected_ids | {get_degraded_entry_id(clip, 1) for clip in client_clips}


@pytest.mark.parametrize("key", ["federated.pso.fit", "federated.scaling"])
def test_a_spec_that_fits_to_private_clips_is_refused_with_the_fix(key):
    with pytest.raises(UserError, match=f"`{key}: clients` would learn from private clips.*Use `public`"):
        load_tiny_spec(PRIVATE, f"{key}=clients")


def test_the_zero_shot_target_cannot_be_the_public_corpus(create_context):
    with pytest.raises(UserError, match="cannot be the public corpus"):
        create_context(PRIVATE, "data.public=synthetic-room")


@pytest.mark.parametrize("privacy", [[], [PRIVATE]], ids=["plain", "private"])
def test_a_finished_run_frees_its_trainer_without_garbage_collection(create_context, monkeypatch, privacy):
    live_trainers = weakref.WeakSet()

    def create_trainer(*arguments, **options):
        trainer = LocalTrainer(*arguments, **options)
        live_trainers.add(trainer)
        return trainer

    monkeypatch.setattr(federated, "LocalTrainer", create_trainer)
    with disable_garbage_collection():
        training = federated.train(create_context("federated.rounds=1", *privacy))
        next(training)
        assert len(live_trainers) == 1
        list(training)
        assert not live_trainers


def test_full_batches_are_padded_to_the_largest_client_and_not_to_batch_size(create_context, monkeypatch):
    compute_gradient = LocalTrainer._compute_gradient
    row_counts = set()

    def record_row_count(trainer, labels, *arguments):
        row_counts.add(len(labels))
        compute_gradient(trainer, labels, *arguments)

    simulate_captures(monkeypatch)
    monkeypatch.setattr(federated, "supports_cuda_graphs", lambda _: True)
    monkeypatch.setattr(LocalTrainer, "_compute_gradient", record_row_count)
    result, _ = train_to_completion(create_context("federated.rounds=1", "federated.batch_size=500"))
    assert result.details["execution"]["cuda_graph"]
    assert row_counts == {max(client["clips"] for client in result.details["clients"])}
