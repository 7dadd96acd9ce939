"""The `evaluate` command."""

from typing import Annotated

import typer

from sser_hpc.cli.cache_options import CacheDirectoryOption
from sser_hpc.cli.model_options import FoldOption, GpuOption, ModelArgument, SeedOption, VariantOption, load_model
from sser_hpc.cli.options import RootOption, SiteOption
from sser_hpc.cli.terminal import handle_user_errors


@handle_user_errors
def evaluate(
    model: ModelArgument,
    corpus: Annotated[str, typer.Argument(help="A known name, or a CSV manifest.", metavar="CORPUS")],
    root: RootOption = None,
    scale_as: Annotated[
        str | None, typer.Option(help="Use this corpus's scaling, and fit none to CORPUS.", metavar="NAME")
    ] = None,
    skip_seen: Annotated[bool, typer.Option("--skip-seen", help="Exclude speakers that the model trained on.")] = False,
    distinct_speakers: Annotated[
        bool, typer.Option("--distinct-speakers", help="State that a manifest's speakers are other people.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores and each prediction as JSON.")] = False,
    variant: VariantOption = None,
    seed: SeedOption = None,
    fold: FoldOption = None,
    gpu: GpuOption = False,
    output_directory: CacheDirectoryOption = None,
    site: SiteOption = None,
) -> None:
    """Score a model on a corpus, without retraining. Speakers that it trained on are refused."""
    from sser_hpc.cli.evaluation_output import print_evaluation
    from sser_hpc.execution.model_cache import open_model_cache
    from sser_hpc.inference import evaluation
    from sser_hpc.spec.loader import load_site

    loaded_model = load_model(model, gpu, variant, seed, fold, output_directory)
    cache = open_model_cache(loaded_model.directory, loaded_model.features, output_directory, load_site(site))
    result = evaluation.evaluate_model(
        loaded_model,
        corpus,
        root,
        scale_as=scale_as,
        skip_seen=skip_seen,
        distinct_speakers=distinct_speakers,
        cache=cache,
    )
    print_evaluation(loaded_model, result, as_json)
