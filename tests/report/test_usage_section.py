"""The report's times and resource usage, which depend on the number of clips."""

import pytest

from tests.execution.test_usage import write_task
from tests.report.test_validity import ExperimentBuilder


def build_experiment(directory, seconds, **params):
    experiment = ExperimentBuilder(directory)
    experiment.add_run(None, **params)
    experiment.results["runs"][0]["seconds"] = seconds
    experiment.results["provenance"]["versions"] = {"hda on logmel code": "0"}
    launch = directory / "launches" / "first"
    launch.mkdir(parents=True)
    (launch / "plan.json").touch()
    write_task(launch, elapsed_seconds=seconds, cpu_seconds=seconds, peak_memory_gb=seconds / 3600)
    return experiment


def test_the_report_has_the_usage_the_request_and_a_suggestion(tmp_path):
    experiment = build_experiment(tmp_path, 3600)
    [row] = experiment.read_table("resource-usage")
    expected = {"CPU-hours used": "1.0", "CPU-hours allocated": "4.0", "GPU-hours": "1.0", "GPU utilisation": "80%"}
    assert row.items() >= (expected | {"peak memory": "1.00 GB", "memory requested": "8 GB"}).items()
    assert "Decrease resources.train.memory_gb" in experiment.write_report()


@pytest.mark.parametrize(("params", "expected_count"), [({"privacy": {"epsilon": 1}}, 1), ({}, 2)])
def test_only_a_report_without_privacy_depends_on_times_and_memory(tmp_path, params, expected_count):
    reports = set()
    for seconds in 3600, 7200:
        directory = tmp_path / str(seconds)
        page = build_experiment(directory, seconds, **params).write_report()
        reports.add((page, *(file.read_text() for file in sorted(directory.glob("report/*")))))
    assert len(reports) == expected_count


def test_a_private_experiment_of_release_0_2_keeps_its_compute_table(tmp_path):
    experiment = ExperimentBuilder(tmp_path)
    experiment.add_run(None, privacy={"epsilon": 1})
    experiment.results["runs"][0]["seconds"] = 12.5
    assert [row["seconds each"] for row in experiment.read_table("compute")] == ["12.5"]
    assert "Resources" not in experiment.write_report()
