import numpy as np
import torch

from sser_hpc.corpora.clips import Clip
from sser_hpc.corpora.task import Task
from sser_hpc.methods.fedemonet.round_reports import RoundReports
from sser_hpc.report.sections.training import MAX_PLOTTED_GROUPS


def test_only_the_plotted_clients_are_validated():
    classes = ["anger", "sadness"]
    validation = [Clip("a", "", "1", label) for label in ("anger", "anger", "anger", "sadness")]
    task = Task(classes, {"a": classes}, [], validation, [], [], [], [])
    validated_weights = []

    def predict_validation(weights):
        validated_weights.append(weights.item())
        return np.tile([0.9, 0.1], (len(validation), 1))

    reports = RoundReports(task, 50, torch.zeros(1), predict_validation)
    for client in range(50):
        reports.record_message(client, torch.tensor([float(client)]), 4)
    clients = reports.finish_round(4)
    assert validated_weights == list(range(MAX_PLOTTED_GROUPS))
    assert [client["validation_war"] for client in clients[:MAX_PLOTTED_GROUPS]] == [0.75] * MAX_PLOTTED_GROUPS
    assert [client["drift"] for client in clients] == list(range(50))
