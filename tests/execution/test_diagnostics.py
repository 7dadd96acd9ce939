from tests.helpers import run_cli


def test_doctor_reports_each_failed_check(tmp_path):
    environment = {"SLURM_CONF": "/dev/null", "PATH": str(tmp_path)}
    output = run_cli("doctor", "--out", tmp_path, "--root", tmp_path, env=environment, status=1).text
    assert "FAIL  SLURM" in output
    assert "ok    workspace" in output
    assert "holds no corpus" in output
