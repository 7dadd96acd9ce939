"""The `export` command."""

from pathlib import Path
from typing import Annotated

import typer

from sser_hpc.cli.model_options import CorpusOption, FoldOption, ModelArgument, SeedOption, VariantOption, load_model
from sser_hpc.cli.terminal import handle_user_errors, print_line
from sser_hpc.files import expand_path


@handle_user_errors
def export(
    model: ModelArgument,
    output_path: Annotated[Path, typer.Argument(help="The file to write.", metavar="FILE.onnx")],
    corpus: CorpusOption = None,
    variant: VariantOption = None,
    seed: SeedOption = None,
    fold: FoldOption = None,
) -> None:
    """Export a model to ONNX, and verify it against `predict`."""
    from sser_hpc.inference.export.writer import check_export_request

    check_export_request(expand_path(output_path))  # before the model is loaded
    loaded_model = load_model(model, False, variant, seed, fold)
    result = loaded_model.export(output_path, corpus=corpus)
    print_line(f"Wrote {result.path}. On generated speech it is within {result.max_difference:.1g} of `predict`.")
    if result.data_path:
        print_line(f"Its weights are in {result.data_path}: keep both files in one directory, under these names.")
    if result.accepts_waveform:
        print_line("Input: waveform, float32 mono samples at 16 kHz. The graph does not check that they are speech.")
    else:
        print_line(f"Inputs: {', '.join(result.input_names)}, from sser_hpc.load(MODEL).extract_features(AUDIO).")
    absent_classes = [
        name for name in loaded_model.classes if name not in loaded_model.corpora.get(result.corpus or "", [name])
    ]
    print_line(f"Outputs: {', '.join(loaded_model.classes)}.")
    if result.corpus:
        consequence = f", and never predicts {', '.join(absent_classes)}" if absent_classes else ""
        print_line(f"It treats every recording as {result.corpus}{consequence}. --corpus selects the corpus.")
