"""A launch's last job, which writes results.json and the report. It always runs, so a plan has no `Step` for it."""

from sser_hpc.planning.plan import Plan, load_inputs

JOB_NAME = "finish"


def finalize_launch(plan: Plan) -> bool:
    """Write the results and the report of `plan`, and return whether the experiment succeeded."""
    from sser_hpc.execution.reporting import write_report_if_stale
    from sser_hpc.execution.results import write_final_results

    results = write_final_results(plan, load_inputs(plan.launch))
    print(write_report_if_stale(plan, results), flush=True)
    return results.succeeded
