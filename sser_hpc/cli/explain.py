"""The `explain` command."""

import os
from pathlib import Path
from typing import Annotated

import typer

from sser_hpc.cli.cache_options import CacheDirectoryOption
from sser_hpc.cli.model_options import (
    CorpusOption,
    FoldOption,
    GpuOption,
    ModelArgument,
    SeedOption,
    VariantOption,
    load_model,
    print_excluded_clip,
)
from sser_hpc.cli.options import AllowNonSpeechOption, RootOption, SiteOption
from sser_hpc.cli.report import resolve_page_path
from sser_hpc.cli.terminal import handle_user_errors, print_line
from sser_hpc.workspace import paths

_DEFAULT_PAGE = Path("explanation.html")


@handle_user_errors
def explain(
    model: ModelArgument,
    audio: Annotated[
        list[str], typer.Argument(help="Files, directories, CSV manifests or known corpora.", metavar="AUDIO...")
    ],
    output_file: Annotated[Path, typer.Option("--to", help="The page to write.", metavar="FILE")] = _DEFAULT_PAGE,
    clip_count: Annotated[
        int | None, typer.Option("--clips", help="Clips for each emotion of a corpus. Default: 5.", min=1)
    ] = None,
    sample_count: Annotated[
        int | None, typer.Option("--samples", help="Perturbed inputs for SHAP and LIME. Default: 1000.", min=400)
    ] = None,
    root: RootOption = None,
    corpus: CorpusOption = None,
    variant: VariantOption = None,
    seed: SeedOption = None,
    fold: FoldOption = None,
    allow_non_speech: AllowNonSpeechOption = False,
    gpu: GpuOption = False,
    output_directory: CacheDirectoryOption = None,
    site: SiteOption = None,
) -> None:
    """Explain a model's predictions: SHAP, LIME, attention and time-frequency maps."""
    from sser_hpc.analysis.explanation.recordings import explain_recordings
    from sser_hpc.execution.model_cache import open_model_cache
    from sser_hpc.files import write_json
    from sser_hpc.report.page import write_page
    from sser_hpc.report.sections.explanation import build_explanation_section, describe_main_findings
    from sser_hpc.spec.analysis import ExplainConfig
    from sser_hpc.spec.loader import load_site
    from sser_hpc.spec.section import validate_section

    os.umask(0o077)
    page = resolve_page_path(output_file)
    options = {name: value for name, value in (("clips", clip_count), ("samples", sample_count)) if value}
    loaded_model = load_model(model, gpu, variant, seed, fold, output_directory)
    settings = validate_section(ExplainConfig, options, "explain")
    cache = open_model_cache(loaded_model.directory, loaded_model.features, output_directory, load_site(site))
    result, excluded_clips = explain_recordings(
        loaded_model, audio, root, corpus, settings, cache=cache, require_speech=not allow_non_speech
    )
    for clip in excluded_clips:
        print_excluded_clip(clip.path, clip.reason)
    write_page(page, "Explanation", [build_explanation_section("What the model uses", result)])
    write_json(page.with_suffix("") / paths.EXPLANATION_FILE, result)
    print_line("\n".join([*describe_main_findings(result), f"Explanation: {page}"]))
