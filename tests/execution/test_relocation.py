import shutil

from tests.helpers import launch_spec, write_manifest, write_tone_corpus


def test_cached_and_linked_runs_name_a_moved_corpus_and_leave_other_experiments_unchanged(tmp_path):
    first_directory, second_directory, third_directory = (
        tmp_path / name for name in ("corpus a", "corpus b", "corpus c")
    )
    rows = [(path.name, speaker, label) for path, speaker, label in write_tone_corpus(first_directory, "abcde")]
    shutil.copyfile(first_directory / rows[0][0], first_directory / "copy.wav")
    write_manifest(first_directory / "m.csv", [*rows, ("copy.wav", *rows[0][1:]), ("absent.wav", *rows[0][1:])])

    def launch_probe(corpus, name):
        settings = "method=probe", "features.set=logmel", "data.target=null", f"data.source={corpus / 'm.csv'}"
        return launch_spec("jobs/hda.yaml", tmp_path / "runs", *settings, f"name={name}")

    def read_outputs(outcome):
        run_directory = outcome.directory / outcome.results["best"]
        texts = [(run_directory / name).read_text() for name in ("predictions.csv", "left_out.json")]
        return [*texts, str(outcome.results["left_out"])]

    original_outputs = read_outputs(launch_probe(first_directory, "first"))
    assert f"the same audio as {first_directory}/" in original_outputs[1]
    relaunched = launch_probe(first_directory.rename(second_directory), "first")
    linked = launch_probe(second_directory.rename(third_directory), "second")
    for outcome, corpus in (relaunched, second_directory), (linked, third_directory):
        assert "All of it is cached" in outcome.text
        assert read_outputs(outcome) == [text.replace(str(first_directory), str(corpus)) for text in original_outputs]
