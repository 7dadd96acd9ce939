"""The generated corpora."""

from sser_hpc.corpora.clips import Corpus
from sser_hpc.corpora.readers.base import CorpusReader, ReadRequest
from sser_hpc.corpora.synthetic import DOMAINS, list_synthetic_corpus


def _read_corpus(request: ReadRequest) -> Corpus:
    return list_synthetic_corpus(request.name, request.synthetic, request.cache_directory)


READER = CorpusReader(read=_read_corpus, matches=lambda reference: reference.lower() in DOMAINS)
