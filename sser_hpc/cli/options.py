"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from sser_hpc.execution.launch_request import SITE_VARIABLE

ExperimentArgument = Annotated[
    str | None, typer.Argument(help="An experiment's directory or name. Default: the latest.", metavar="[EXPERIMENT]")
]
OutputDirectoryOption = Annotated[
    Path, typer.Option("--out", help="The directory that holds experiments.", metavar="DIR")
]
SiteOption = Annotated[Path | None, typer.Option(help="A site profile.", envvar=SITE_VARIABLE, metavar="FILE")]
RootOption = Annotated[
    Path | None,
    typer.Option(
        help="The directory that holds named corpora. Default: $SSER_HPC_DATA, or ./corpora.",
        envvar="SSER_HPC_DATA",
        show_envvar=False,
        metavar="DIR",
    ),
]
AllowNonSpeechOption = Annotated[
    bool, typer.Option("--allow-non-speech", help="Skip the check for speech, as for a corpus of laughs or cries.")
]
