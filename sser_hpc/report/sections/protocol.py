"""The Protocol section: the conditions under which the result holds."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

from sser_hpc.features.extractors.registry import describe_features
from sser_hpc.files import read_json
from sser_hpc.methods.registry import find_method
from sser_hpc.report.blocks import Facts, Section, Table
from sser_hpc.report.messages import PROTOCOL_NOTICES, describe_selection, format_count, format_value
from sser_hpc.report.run_groups import ReportedExperiment, RunGroup, list_scored_sets
from sser_hpc.report.sections.privacy_headline import build_privacy_cards
from sser_hpc.report.sections.result import MAX_LISTED_ITEMS, WARNING_FLAGS
from sser_hpc.spec.loader import flatten_sections
from sser_hpc.workspace import paths

_TARGET_USE_DESCRIPTIONS = {
    "adaptation": "Adaptation: training saw the target's audio, and none of its labels.",
    "zero-shot": "Zero-shot: training saw nothing of the target.",
    None: "None: scores are on held-out speakers of the sources.",
}
_IGNORED_KEY_PREFIXES = "name", "sweep", "grid", "ensemble", "report", "explain", "resources", "data.root"


def _join_distinct(texts: Iterable[str | None]) -> str:
    distinct_texts = list(dict.fromkeys(filter(None, texts)))
    parts = distinct_texts[:MAX_LISTED_ITEMS]
    if len(distinct_texts) > MAX_LISTED_ITEMS:
        parts.append(f"and {len(distinct_texts) - MAX_LISTED_ITEMS} more")
    return "; ".join(parts)


def _describe_feature_sets(experiments: Sequence[ReportedExperiment], groups: Sequence[RunGroup]) -> str:
    if not groups:
        return _join_distinct(experiment.spec["features"]["set"] for experiment in experiments)
    return _join_distinct(describe_features(group.settings["features"]) for group in groups)


def _list_encoders(group: RunGroup) -> list[str]:
    """Read the revisions from a model, since the launcher pins them and the spec may have none."""
    file = group.find_file(f"{paths.MODEL_DIRECTORY}/{paths.MODEL_FILE}")
    features = read_json(file)["features"] if file else {}
    encoders = [feature_set.get("encoder") or {} for feature_set in (features, *features.get("extra", {}).values())]
    return [f"{encoder['model']}, revision {encoder['revision']}" for encoder in encoders if encoder.get("revision")]


def _describe_software(experiment: ReportedExperiment) -> str | None:
    """Name the release that launched the runs, which may be older than the one that builds the report."""
    version = experiment.results.provenance.versions.get("sser_hpc")
    return f"sser_hpc {version}" if version else None


def _describe_outputs(groups: Sequence[RunGroup], *, has_classes: bool) -> str:
    runs = (run for group in groups if group.label_type.has_classes == has_classes for run in group.done_runs)
    return _join_distinct(", ".join(run.classes) for run in runs)


def _describe_data(experiments: Sequence[ReportedExperiment]) -> str:
    synthetic_flags = {experiment.results.synthetic for experiment in experiments}
    if synthetic_flags == {True}:
        return "synthetic"
    return "partly synthetic" if True in synthetic_flags else "real recordings"


def _describe_folds(group: RunGroup) -> str:
    folds = group.settings["data"]["folds"]
    if not folds:
        return ""
    tested_folds = {run.params.get("data.fold") for run in group.done_runs}
    if folds == "auto":  # the corpus determines their number, which only a grid over all of them records
        if (group.experiment.spec.get("grid") or {}).get("folds") != "all":
            return f"{len(tested_folds)} of the corpus's folds"
        folds = len({run.params.get("data.fold") for run in group.runs})
    return f"{len(tested_folds)} of {folds if isinstance(folds, int) else len(folds)}"


def _describe_target_speakers(groups: Sequence[RunGroup]) -> str:
    speakers_by_corpus = {
        corpus: outcomes.speakers
        for group, corpus, outcomes in list_scored_sets(groups)
        if not any(run.is_source(corpus) for run in group.done_runs)
    }
    return _join_distinct(f"{corpus}: {', '.join(speakers)}" for corpus, speakers in speakers_by_corpus.items())


def _describe_validation_use(group: RunGroup) -> str | None:
    method = find_method(group.settings["method"])
    if not method or not any(run.protocol.speakers.validation for run in group.done_runs):
        return None
    return method.describe_validation_use(group.settings.get(method.sections[0], {}))


def _describe_selection(experiment: ReportedExperiment, groups: Sequence[RunGroup]) -> str:
    results = experiment.results
    if not results.selection:
        return "None: each run's last model is scored."
    params = [
        f"{key} = {format_value(value)}"
        for group in groups
        if group.experiment is experiment
        for key, value in group.runs[0].params.items()
    ]
    trials = format_count(len(results.runs), "trial")
    if repeat_count := max((len(run.repeats) for run in results.runs), default=0):
        trials += f" (each the average of {format_count(repeat_count, 'repeat')}, scored as one model)"
    return f"The best of {trials}, {describe_selection(results)}: {', '.join(params) or 'none is done'}."


def _list_privacy_facts(experiments: Sequence[ReportedExperiment], groups: Sequence[RunGroup]) -> list[tuple[str, str]]:
    statements_by_group = ([run.privacy for run in group.runs if run.privacy] for group in groups)
    weakest_statements = [
        max(statements, key=attrgetter("epsilon")) for statements in statements_by_group if statements
    ]
    texts = [
        f"ε = {statement.epsilon:.3g}, δ = {statement.delta:g} for each {statement.unit}"
        for statement in weakest_statements
    ]
    if any(not group.settings.get("privacy") for group in groups):
        texts.append("no differential privacy")
    totals = [detail for _, _, detail in build_privacy_cards(experiments, groups)]
    not_covered = dict.fromkeys(text for statement in weakest_statements for text in statement.not_covered)
    return [
        ("Privacy in total", " ".join(totals)),
        ("Each run alone" if totals else "Privacy", _join_distinct(texts)),
        ("Not covered by ε", "; ".join(not_covered)),
    ]


def _describe_excluded_clips(experiments: Sequence[ReportedExperiment], groups: Sequence[RunGroup]) -> str:
    """Count the excluded clips, except in private experiments: the guarantee does not cover which were unusable."""
    excluded_clips: set[tuple[object, ...]] = set()
    for experiment in experiments:
        specs = [experiment.spec, *(group.settings for group in groups if group.experiment is experiment)]
        if not any(spec.get("privacy") for spec in specs):
            excluded_clips.update(
                (clip.path, clip.start, clip.end, clip.channel) for clip in experiment.results.left_out
            )
    if not excluded_clips:
        return ""
    return f"{format_count(len(excluded_clips), 'clip')}, each with its reason in results.json"


def _build_speaker_table(groups: Sequence[RunGroup]) -> Table:
    rows = []
    for group in groups:
        for run in group.done_runs:
            splits = run.protocol.speakers
            fold = run.params.get("data.fold")
            fold_text = "" if fold is None else str(fold)
            for corpus in splits.train:
                train, validation, test = (
                    ", ".join(speakers.get(corpus, ())) for speakers in (splits.train, splits.validation, splits.test)
                )
                rows.append((corpus, fold_text, "all others" if run.privacy else train, validation, test))
    rows = list(dict.fromkeys(rows))
    header = ["corpus", "fold", "training", "validation", "test"]
    return Table("Source speakers", header, rows, is_collapsed=len(rows) > MAX_LISTED_ITEMS)


def _build_settings_table(groups: Sequence[RunGroup]) -> Table:
    settings_by_system: dict[str, dict[str, Any]] = {}
    for group in groups:
        if group.system not in settings_by_system:
            settings_by_system[group.system] = flatten_sections(group.settings)
    all_settings = list(settings_by_system.values())
    varied_keys = [
        key
        for key in dict.fromkeys(key for settings in all_settings for key in settings)
        if not key.startswith(_IGNORED_KEY_PREFIXES)
        and any(settings.get(key) != all_settings[0].get(key) for settings in all_settings)
    ]
    rows = [
        [system, ", ".join(f"{key} = {format_value(settings[key])}" for key in varied_keys if key in settings)]
        for system, settings in settings_by_system.items()
    ]
    return Table("Settings that differ", ["variant", "settings"], rows if varied_keys else [], is_collapsed=True)


def build_protocol_section(experiments: Sequence[ReportedExperiment], groups: Sequence[RunGroup]) -> Section:
    """Show the data, splits, selection and privacy of `experiments`, whose runs are in `groups`."""
    runs = [run for group in groups for run in group.done_runs]
    flags = [flag for flag in PROTOCOL_NOTICES if any(getattr(run.protocol, flag) for run in runs)]
    facts = [
        ("Method", _join_distinct(group.settings["method"] for group in groups)),
        ("Features", _describe_feature_sets(experiments, groups)),
        ("Encoder", _join_distinct(text for group in groups for text in _list_encoders(group))),
        ("Task", _join_distinct(group.task for group in groups)),
        ("Data", _describe_data(experiments)),
        ("Classes", _describe_outputs(groups, has_classes=True)),
        ("Dimensions", _describe_outputs(groups, has_classes=False)),
        ("Folds", _join_distinct(map(_describe_folds, groups))),
        ("Target", " ".join(dict.fromkeys(_TARGET_USE_DESCRIPTIONS[run.protocol.target] for run in runs))),
        ("Target speakers", _describe_target_speakers(groups)),
        ("Public corpus", _join_distinct(run.protocol.public for run in runs)),
        ("Selection", _join_distinct(_describe_selection(experiment, groups) for experiment in experiments if groups)),
        ("Validation", _join_distinct(map(_describe_validation_use, groups))),
        *_list_privacy_facts(experiments, groups),
        ("Also", " ".join(PROTOCOL_NOTICES[flag] for flag in flags if flag not in WARNING_FLAGS)),
        ("Left out", _describe_excluded_clips(experiments, groups)),
        ("Software", _join_distinct(map(_describe_software, experiments))),
    ]
    fact_list = Facts([(name, text) for name, text in facts if text])
    return Section("Protocol", [fact_list, _build_speaker_table(groups), _build_settings_table(groups)])
