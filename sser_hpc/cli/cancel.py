"""The `cancel` command."""

from sser_hpc.cli.options import ExperimentArgument, OutputDirectoryOption
from sser_hpc.cli.terminal import handle_user_errors, print_line
from sser_hpc.execution.launch_request import DEFAULT_OUTPUT_DIRECTORY


@handle_user_errors
def cancel(
    experiment: ExperimentArgument = None, output_directory: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY
) -> None:
    """End an experiment's jobs. Finished work stays, and a relaunch resumes the rest."""
    from sser_hpc.execution.cancellation import cancel_experiment
    from sser_hpc.execution.discovery import find_experiment

    directory = find_experiment(experiment, output_directory)
    print_line(f"{directory}: cancelled." if cancel_experiment(directory) else f"{directory}: nothing is running.")
