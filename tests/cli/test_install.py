import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.xdist_group("wheel")


def run_installed_cli(project_directory, *arguments):
    """Run the unpacked wheel's command in `project_directory`, assert that it was imported, and return the output."""
    site_directory = project_directory.with_name("site")
    script = "import sser_hpc.cli.main as main; print(main.__file__); main.app()"
    environment = {**os.environ, "PYTHONPATH": f"{site_directory}{os.pathsep}{os.environ['PYTHONPATH']}"}
    command = [sys.executable, "-c", script, *arguments]
    output = subprocess.check_output(command, cwd=project_directory, env=environment, text=True)
    assert output.startswith(str(site_directory))
    return output


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    """A directory outside the checkout that had one edited spec before a wheel's `init` ran in it."""
    root = tmp_path_factory.mktemp("wheel")
    build_command = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={root}"]
    subprocess.run(build_command, cwd=ROOT, check=True, capture_output=True)
    subprocess.run([sys.executable, "-m", "zipfile", "-e", *root.glob("*.whl"), root / "site"], check=True)
    directory = root / "project"
    (directory / "jobs").mkdir(parents=True)
    (directory / "jobs/extract.yaml").write_text("edited")
    run_installed_cli(directory, "init")
    return directory


def test_init_keeps_an_existing_file(project_directory):
    assert (project_directory / "jobs/extract.yaml").read_text() == "edited"


def test_init_copies_the_example_specs(project_directory):
    spec = "sweeps/paper/dp_noise.yaml"
    assert (project_directory / spec).read_bytes() == (ROOT / spec).read_bytes()


def test_init_writes_the_interpreter_path_into_the_sbatch_script(project_directory):
    assert sys.executable in (project_directory / "slurm/federated.sh").read_text()


def test_a_wheel_plans_an_example_spec(project_directory):
    output = run_installed_cli(project_directory, "launch", "sweeps/hda_lambdas.yaml", "--dry-run", "--backend=local")
    assert "#SBATCH" in output
