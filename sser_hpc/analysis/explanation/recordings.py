"""Explaining the recordings and corpora that a user names."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from sser_hpc.analysis.explanation.clips import explain_clips, require_explainable_predictor, sample_clips
from sser_hpc.corpora.clips import Clip, ExcludedClip
from sser_hpc.corpora.readers.manifest import is_manifest
from sser_hpc.corpora.readers.registry import find_reader
from sser_hpc.errors import UserError
from sser_hpc.features.cache import FeatureCache
from sser_hpc.inference.cached_features import load_features_in_memory
from sser_hpc.inference.evaluation import open_corpus
from sser_hpc.inference.model import Model
from sser_hpc.inference.recordings import assign_corpus, collect_clips
from sser_hpc.reasons import ExclusionCode
from sser_hpc.spec.analysis import ExplainConfig


def explain_recordings(
    model: Model,
    references: Sequence[str],
    root: Path | None,
    corpus: str | None,
    config: ExplainConfig,
    *,
    cache: FeatureCache | None = None,
    require_speech: bool = True,
) -> tuple[dict[str, Any], list[ExcludedClip]]:
    """Explain each file in `references`, and a sample of each directory and corpus there, under `model` and `config`.

    Named corpora lie under `root`, and their features are read from and added to `cache`. `corpus` selects a scaling.
    With `require_speech`, a file without speech is excluded as in `predict`. A corpus is used whole, as in `evaluate`.
    """
    require_explainable_predictor(model)
    original_clips: list[Clip] = []
    sampled_digests: set[str] = set()
    with ExitStack() as stack:
        for reference in references:
            is_named = "/" not in reference and (root or not Path(reference).exists()) and find_reader(reference)
            if is_named or is_manifest(reference):
                reference_clips = stack.enter_context(open_corpus(model, reference, root))[0].clips
            else:
                reference_clips = [
                    replace(clip, digest=clip.path) for clip in collect_clips([Path(reference)], model.corpora)
                ]
            candidates = [clip for clip in reference_clips if clip.label in ("", *model.classes)]
            sampled_digests |= {clip.digest for clip in sample_clips(candidates, config.clips)}
            original_clips += reference_clips
        clips = model.assign_corpora([assign_corpus(clip, model.corpora) for clip in original_clips], corpus)
        sampled_originals = {
            clip.digest: original
            for clip, original in zip(clips, original_clips, strict=True)
            if original.digest in sampled_digests
        }
        batches = (
            batch
            for batch in model.iterate_batches(clips, 1)
            if any(clip.digest in sampled_originals for clip in batch)
        )
        # A standalone file's digest is its path, so only a corpus's clips can be cached.
        indexed_clips = {
            clip.digest: original
            for clip, original in zip(clips, original_clips, strict=True)
            if original.digest != original.path
        }
        required_clips = [clip for batch in batches for clip in batch]
        usable_clips, features, excluded_clips = load_features_in_memory(
            model, required_clips, indexed_clips, cache, require_speech
        )
    explained_clips = [clip for clip in usable_clips if clip.digest in sampled_originals]
    if not explained_clips:
        reason = (
            f"{excluded_clips[0].path}: {excluded_clips[0].reason}"
            if excluded_clips
            else "no label is a class of the model"
        )
        has_non_speech = any(clip.code == ExclusionCode.NO_SPEECH for clip in excluded_clips)
        hint = " To explain other sounds, such as laughter, add --allow-non-speech." if has_non_speech else ""
        raise UserError(f"There is no clip to explain: {reason}.{hint}")
    explanation = explain_clips(model, explained_clips, usable_clips, features, config.samples)
    for record, clip in zip(explanation["clips"], explained_clips, strict=True):
        record["corpus"] = sampled_originals[clip.digest].corpus or "recordings"  # not the corpus used for scaling
    return explanation, excluded_clips
