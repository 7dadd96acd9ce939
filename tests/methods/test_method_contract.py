"""What a run requires of a method's `train`."""

import pytest

from sser_hpc.errors import UserError
from sser_hpc.execution.runs import perform_run_alone
from sser_hpc.methods.interface import TrainingResult


def run_with_train_function(context, train, monkeypatch):
    lazy_function = context.spec.method_definition.train
    monkeypatch.setattr(f"{lazy_function.module}.{lazy_function.name}", train)
    list(perform_run_alone(context, synthetic=True))


def test_a_private_run_whose_method_states_no_privacy_saves_no_model(create_context, monkeypatch):
    def train_without_noise(context):
        yield from ()
        return TrainingResult({}, {}, {})

    context = create_context("jobs/federated_private.yaml", "method=private_head", "features.set=logmel")
    with pytest.raises(UserError, match="returned no `privacy` statement"):
        run_with_train_function(context, train_without_noise, monkeypatch)
    assert not (context.directory / "model").exists()


def test_a_train_function_that_is_not_a_generator_is_refused(create_context, monkeypatch):
    context = create_context("jobs/hda.yaml", "method=probe", "features.set=logmel")
    with pytest.raises(UserError, match="must be a generator"):
        run_with_train_function(context, lambda _: TrainingResult({}, {}, {}), monkeypatch)
