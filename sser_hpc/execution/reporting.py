"""Reading experiments for a report, and ending a launch with one."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from sser_hpc.cluster import claims
from sser_hpc.errors import UserError, describe_error
from sser_hpc.execution import discovery, results
from sser_hpc.files import compute_key, read_json, write_json
from sser_hpc.planning import step_outputs
from sser_hpc.planning.cache_keys import get_report_versions
from sser_hpc.planning.plan import Plan, load_inputs, load_plan
from sser_hpc.workspace import paths
from sser_hpc.workspace.records import Results, load_results

if TYPE_CHECKING:
    from sser_hpc.report.run_groups import ReportedExperiment


def has_current_results(directory: Path) -> bool:
    """Return whether the experiment in `directory` has results that were written after its latest launch began."""
    launches = discovery.list_launches(directory)
    file = directory / paths.RESULTS_FILE
    return file.exists() and (not launches or file.stat().st_mtime >= (launches[-1] / paths.PLAN_FILE).stat().st_mtime)


def load_partial_results(directory: Path) -> Results:
    """Return results.json, or what it would hold now if a launch has begun since it was written."""
    if has_current_results(directory):
        return load_results(directory)
    launches = discovery.list_launches(directory)
    if not launches:
        raise UserError(f"{directory} has no results: none of its steps has run.")
    return results.collect_results(load_plan(launches[-1]), load_inputs(launches[-1]), {})


def read_experiment(directory: Path, experiment_results: Results | None = None) -> "ReportedExperiment":
    """Read the experiment in `directory` for a report, with `experiment_results` in place of its stored results."""
    from sser_hpc.execution.usage_summary import summarize_usage
    from sser_hpc.report.run_groups import ReportedExperiment

    experiment_results = experiment_results or load_partial_results(directory)
    read_metrics = cache(step_outputs.read_metrics)
    spec = experiment_results.provenance.spec
    return ReportedExperiment(
        directory,
        spec,
        experiment_results,
        lambda run: read_metrics(step_outputs.resolve_output_directory(directory / run.id)),
        summarize_usage(discovery.list_launches(directory)),
    )


def write_report_if_stale(plan: Plan, experiment_results: Results) -> str:
    """Write the report of `experiment_results`, those of `plan`, if it is stale. Returns a message, also on failure."""
    report_file = plan.directory / paths.REPORT_FILE
    stamp_file = plan.directory / paths.LAUNCHES_DIRECTORY / paths.REPORT_STAMP_FILE
    stamp = compute_key(
        {**experiment_results.to_json(), "provenance": None},
        plan.spec.report.model_dump(),
        get_report_versions(),
        len(discovery.list_launches(plan.directory)),  # each adds to the resource usage
    )

    def is_current() -> bool:
        return report_file.exists() and read_json(stamp_file) == stamp

    try:
        if not is_current():
            # With --wait, the launcher and the last job both reach this point.
            with claims.acquire_claim(stamp_file.with_suffix(""), plan.launch.name):
                if not is_current():
                    from sser_hpc.report.builder import write_report

                    write_report(report_file, [read_experiment(plan.directory, experiment_results)], plan.spec.report)
                    write_json(stamp_file, stamp)
    except Exception as error:
        return f"The results are safe, but their report failed: {describe_error(error)}"
    return f"Report: {report_file}"
