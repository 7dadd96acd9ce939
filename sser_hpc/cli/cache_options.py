"""The option that selects a feature cache for `evaluate` and `explain`."""

from pathlib import Path
from typing import Annotated

import typer

CacheDirectoryOption = Annotated[
    Path | None,
    typer.Option(
        "--out",
        help="The output directory with MODEL's name and the feature cache. Default: the model's own, or ./runs.",
        metavar="DIR",
    ),
]
