"""Tasks built from manifests and layouts whose audio is never read."""

from dataclasses import replace

from sser_hpc.corpora.clips import Clip, Corpus
from sser_hpc.corpora.readers.manifest import read_manifest
from sser_hpc.corpora.readers.registry import LAYOUTS
from sser_hpc.corpora.screening import ExtractionIndex
from sser_hpc.corpora.task import build_task
from sser_hpc.spec.schema import Spec
from tests.helpers import write_manifest

LABELS = ("anger", "happiness", "neutral", "sadness")


def make_rows(speaker_count=10, labels=LABELS, prefix="p"):
    """Return (path, speaker, label, split) for two takes of each speaker and label."""
    return [
        (f"{prefix}{speaker}-{label}-{take}", f"{prefix}{speaker}", label, "")
        for speaker in range(speaker_count)
        for label in labels
        for take in range(2)
    ]


def make_manifest(directory, rows, name="mine"):
    """Write and read a manifest of `rows`. A clip's digest is its file name."""
    corpus = read_manifest(name, write_manifest(directory / f"{name}.csv", rows, ("path", "speaker", "label", "split")))
    return replace(corpus, clips=[replace(clip, digest=clip.path.rpartition("/")[2]) for clip in corpus.clips])


def make_layout(name, labels=LABELS, speaker_count=10):
    rows = make_rows(speaker_count, labels, prefix=name)
    clips = [Clip(name, path, speaker, label, digest=path) for path, speaker, label, _ in rows]
    return Corpus(name, clips, LAYOUTS[name].classes)


def make_task(source, target=None, *, method="probe", rejected=(), sections=None, **data):
    data = {"source": "source", "target": "target" if target else None, "public": "public", **data}
    spec = Spec(name="t", method=method, data=data, **(sections or {}))
    corpora = {"source": source, "target": target, "public": make_layout("crema-d")}
    return build_task(spec, corpora, ExtractionIndex(rejected=dict.fromkeys(rejected, "silent")))


def make_private_task(source, privacy=None, **data):
    return make_task(source, method="federated", sections={"privacy": privacy or {"epsilon": 1}}, **data)


def get_roles(task):
    return {clip.digest: role for role in ("train", "validation", "test") for clip in getattr(task, role)}
