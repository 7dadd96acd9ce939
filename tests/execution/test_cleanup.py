import json
import os
from types import SimpleNamespace

import pytest

from sser_hpc.cluster.claims import acquire_claim
from sser_hpc.execution.cleanup import free_disk_space, measure_disk_usage
from sser_hpc.spec.resources import SiteConfig
from tests.helpers import TINY_HDA, launch_spec, run_cli, start_launch, wait_until

pytestmark = pytest.mark.xdist_group("cleanup")


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Finish one experiment, cancel a second, and record the workspace's state after each `clean`."""
    directory = tmp_path_factory.mktemp("cleanup")
    output_directory = directory / "runs"
    site_file = directory / "site.yaml"
    site_file.write_text("cache: $SCRATCH/features\nshare_cache: true")
    environment = {"SCRATCH": str(directory / "scratch"), "SSER_HPC_SITE": str(site_file)}
    finished = launch_spec("jobs/hda.yaml", output_directory, *TINY_HDA, env=environment)
    shards = list(directory.glob("scratch/**/*.h5"))
    history = SimpleNamespace(finished=finished, shard_modes={shard.stat().st_mode & 0o777 for shard in shards})

    def run_clean(*options):
        run_cli("clean", "--out", output_directory, *options, env=environment)
        return SimpleNamespace(has_checkpoint=checkpoint.exists(), shard_count=sum(shard.exists() for shard in shards))

    launcher = start_launch(
        "jobs/hda.yaml", output_directory, *TINY_HDA, "name=long", "hda={steps: 100000, checks: 2000}"
    )
    try:
        [checkpoint] = wait_until(lambda: list(output_directory.glob("long-*/*.partial/checkpoint.safetensors")))
        history.running_status = json.loads(run_cli("status", "--out", output_directory, "--json").text)
        history.after_clean_while_running = run_clean("--yes", "--days", "0")
        run_cli("cancel", "long", "--out", output_directory)
        history.exit_status = launcher.wait()
    finally:
        launcher.terminate()
    history.cancelled_status = run_cli("status", "long", "--out", output_directory).text

    files = [file for file in finished.directory.rglob("*.*") if file.is_file()]
    history.contents_before = {file: file.read_bytes() for file in files}
    os.utime(checkpoint, (0, 0))
    history.after_unconfirmed_clean = run_clean()
    history.after_default_clean = run_clean("--yes")
    history.after_full_clean = run_clean("--yes", "--days", "0")
    history.contents_after = {file: file.read_bytes() for file in files}
    history.relaunch = launch_spec("jobs/hda.yaml", output_directory, *TINY_HDA, env=environment)
    history.shard_count = len(shards)
    return history


def test_shards_of_a_shared_cache_are_group_writable(history):
    assert history.shard_modes == {0o660}


def test_status_shows_the_progress_of_a_running_step(history):
    status = history.running_status
    assert (status["state"], status["steps"][-1]["state"]) == ("running", "running")
    progress = status["steps"][-1]["progress"]
    assert status["steps"][-1]["detail"].startswith(f"step {progress['step']}/100000, loss {progress['loss']:.3g}")


def test_cancel_ends_a_local_launch(history):
    assert history.exit_status == 130
    assert "cancelled" in history.cancelled_status


def test_clean_keeps_features_and_checkpoints_while_a_launch_is_live(history):
    assert history.after_clean_while_running.has_checkpoint
    assert history.after_clean_while_running.shard_count == history.shard_count


def test_clean_without_yes_keeps_an_old_checkpoint(history):
    assert history.after_unconfirmed_clean.has_checkpoint


def test_clean_keeps_recent_features_of_a_site_cache(history):
    assert history.after_default_clean.shard_count == history.shard_count


def test_clean_with_zero_days_deletes_features_and_checkpoints(history):
    assert not history.after_full_clean.has_checkpoint
    assert history.after_full_clean.shard_count == 0


def test_clean_leaves_a_finished_experiment_cached(history):
    assert history.contents_after == history.contents_before
    assert "All of it is cached" in history.relaunch.text
    assert f"{history.finished.directory}: done" in run_cli("status", history.finished.directory).text


def write_repeat_file(output_directory, relative_path, *, is_old=True):
    file = output_directory / "sweep-00000000/trial-000.partial" / relative_path
    file.parent.mkdir(parents=True, exist_ok=True)
    (output_directory / "sweep-00000000/spec.yaml").touch()
    file.touch()
    if is_old:
        os.utime(file, (0, 0))
    return file


def test_clean_deletes_only_the_old_checkpoints_of_an_unfinished_trials_repeats(tmp_path):
    old_checkpoint = write_repeat_file(tmp_path, "repeat-00/checkpoint.safetensors")
    kept_files = [
        write_repeat_file(tmp_path, "repeat-00/metrics.jsonl"),
        write_repeat_file(tmp_path, "repeat-01/checkpoint.safetensors", is_old=False),
        write_repeat_file(tmp_path, "repeat-02/checkpoint.safetensors"),
        write_repeat_file(tmp_path, "repeat-02/ledger-0.json"),
    ]
    free_disk_space(measure_disk_usage(tmp_path, SiteConfig(), 7))
    assert not old_checkpoint.exists()
    assert all(file.exists() for file in kept_files)


def test_clean_keeps_the_repeat_checkpoints_of_a_claimed_trial(tmp_path):
    checkpoint = write_repeat_file(tmp_path, "repeat-00/checkpoint.safetensors")
    with acquire_claim(tmp_path / "sweep-00000000/trial-000", "launch"):
        free_disk_space(measure_disk_usage(tmp_path, SiteConfig(), 7))
        assert checkpoint.exists()
