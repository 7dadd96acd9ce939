"""The definition of `extract`, which stops after the features."""

from typing import Any, NoReturn

from sser_hpc.errors import UserError
from sser_hpc.methods.base import MethodDefinition


def _refuse_model(*arguments: Any) -> NoReturn:
    raise UserError("`method: extract` has no model to train or load.")


EXTRACT = MethodDefinition(
    train=_refuse_model, load=_refuse_model, sections=(), default_features="logmel", trains=False
)
