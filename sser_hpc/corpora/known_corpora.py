"""The registered corpora whose paths give their speakers and labels."""

from pathlib import Path

from sser_hpc.corpora.clips import Corpus
from sser_hpc.corpora.index import read_corpus
from sser_hpc.spec.data import DataConfig


def read_layout(name: str, root: Path) -> Corpus:
    """List the clips of the corpus `name` under `root`, without hashing them."""
    return read_corpus(name, name, DataConfig(source=[name], root=str(root)), Path())
