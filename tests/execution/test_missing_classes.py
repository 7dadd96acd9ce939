from tests.helpers import launch_spec, write_manifest, write_tone, write_tone_corpus


def test_a_score_names_the_classes_that_its_clips_lack(tmp_path):
    rows = [(*row, "test" if row[1] == "d" else "train") for row in write_tone_corpus(tmp_path, "abcd")]
    for index, speaker in enumerate("abc" * 3):
        rows.append((write_tone(tmp_path / f"neutral-{index}.wav", 400 + index), speaker, "neutral", "train"))
    manifest = write_manifest(tmp_path / "tones.csv", rows, ("path", "speaker", "label", "split"))
    spec_file = tmp_path / "spec.yaml"
    spec_file.write_text(f"method: probe\nfeatures: {{set: logmel}}\ndata: {{source: [{manifest}], validation: 0}}\n")
    outcome = launch_spec(spec_file, tmp_path / "runs")
    assert outcome.results["runs"][0]["scores"]["tones"]["missing_classes"] == ["neutral"]
    assert "tones: UAR and macro-F1 leave out neutral" in outcome.text
