import json
import os
import subprocess
import time
from dataclasses import asdict, replace

import psutil
import pytest

from sser_hpc.cluster import claims
from sser_hpc.cluster.machine import ProcessIdentity
from sser_hpc.execution import job_submission, launch_state
from sser_hpc.files import read_json, write_json
from sser_hpc.planning.planner import plan_experiment
from sser_hpc.spec.loader import load_spec
from sser_hpc.spec.resources import SiteConfig
from tests.helpers import ROOT, SMALL_DATA, TINY_HDA, launch_spec, run_cli, start_launch, wait_until


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "HEARTBEAT_SECONDS", 0.05)
    spec = load_spec(ROOT / "jobs/hda.yaml", SMALL_DATA)
    experiment = plan_experiment(spec, SiteConfig(), tmp_path, save=True)
    plan = job_submission.build_plan(experiment, spec, SiteConfig(), "local", experiment.steps)
    job_submission.freeze_launch(plan, experiment)
    yield plan
    (plan.launch / "finished").touch()


def test_a_launcher_renews_its_heartbeat(plan):
    launcher_file = plan.launch / "launcher.json"
    os.utime(launcher_file, (1, 1))
    wait_until(lambda: launcher_file.stat().st_mtime > 1, timeout=20)


def test_a_launch_on_another_host_is_live_until_all_its_heartbeats_expire(plan, monkeypatch):
    write_json(plan.launch / "launcher.json", asdict(replace(ProcessIdentity.get_current(), host="login2/1")))
    assert launch_state.is_launch_live(plan.launch, [])
    monkeypatch.setattr(claims, "EXPIRY_SECONDS", -1)
    assert not launch_state.is_launch_live(plan.launch, [])
    with claims.acquire_claim(plan.steps[0].output, "another launch"):
        assert not launch_state.is_launch_live(plan.launch, [])
    with claims.acquire_claim(plan.steps[0].output, plan.launch.name):
        assert launch_state.is_launch_live(plan.launch, [])


def test_status_clean_and_cancel_work_on_a_launch_of_another_host(tmp_path):
    launcher = start_launch("jobs/hda.yaml", tmp_path, *TINY_HDA, "hda={steps: 100000, checks: 2000}")
    with subprocess.Popen(["sleep", "600"]) as unrelated_process:
        try:
            [checkpoint] = wait_until(lambda: list(tmp_path.glob("*/*.partial/checkpoint.safetensors")))
            [launcher_file] = tmp_path.glob("*/launches/*/launcher.json")
            remote_identity = {
                "host": "login2/1",
                "pid": unrelated_process.pid,
                "started": psutil.Process(unrelated_process.pid).create_time(),
            }
            write_json(launcher_file, read_json(launcher_file) | remote_identity)
            needed_files = [checkpoint, *tmp_path.glob("cache/**/shard.h5"), *tmp_path.glob("code/*")]

            assert json.loads(run_cli("status", "--out", tmp_path, "--json").text)["state"] == "running"
            run_cli("clean", "--out", tmp_path, "--yes", "--days=0")
            assert all(file.exists() for file in needed_files)
            run_cli("cancel", "--out", tmp_path)
            assert launcher.wait(60) == 130
            assert unrelated_process.poll() is None
        finally:
            unrelated_process.kill()
            launcher.terminate()


def test_clean_keeps_recent_features_of_a_site_cache_inside_the_output_directory(tmp_path):
    site_file = tmp_path / "site.yaml"
    site_file.write_text(f"cache: {tmp_path}/scratch/shared")
    launch_spec("jobs/extract.yaml", tmp_path / "other", *SMALL_DATA, "--site", site_file)
    old_shard, recent_shard = tmp_path.glob("scratch/**/shard.h5")
    os.utime(old_shard.parent, (time.time() - 8 * 86400,) * 2)
    run_cli("clean", "--out", tmp_path / "scratch", "--site", site_file, "--yes")
    assert (old_shard.exists(), recent_shard.exists()) == (False, True)
