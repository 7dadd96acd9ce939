"""Converting torch code to an ONNX graph, without the exporter's output."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr

import onnx_ir as ir
import onnxscript.optimizer
import torch
from torch import Tensor, nn

from sser_hpc.errors import UserError

OPSET_VERSION = 20


class _FunctionModule(nn.Module):
    def __init__(self, function: Callable[..., Sequence[Tensor]], module: nn.Module) -> None:
        super().__init__()
        self.function = function
        self.module = module

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return list(self.function(*inputs))


@contextmanager
def _suppress_diagnostics() -> Iterator[None]:
    """The exporter logs, warns and, when it fails, prints the partial graph."""
    disabled_level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled_level)


def trace_function(
    function: Callable[..., Sequence[Tensor]], module: nn.Module, examples: Sequence[Tensor], *, has_variable_rows: bool
) -> ir.Model:
    """Return the unoptimized model of `function`, which uses the weights of `module`, for arguments like `examples`.

    With `has_variable_rows`, the first axis of each argument may have any length.
    """
    dynamic_shapes = ([{0: torch.export.Dim.DYNAMIC} for _ in examples],) if has_variable_rows else None
    try:
        with _suppress_diagnostics(), torch.no_grad():
            exported = torch.export.export(
                _FunctionModule(function, module).eval(), (list(examples),), dynamic_shapes=dynamic_shapes
            )
            program = torch.onnx.export(exported, opset_version=OPSET_VERSION, optimize=False, verbose=False)
    except Exception as error:  # tracing runs a plug-in's code, which can raise anything
        cause: BaseException = error
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
            cause = cause.__cause__
        first_line = str(cause).strip().partition("\n")[0]
        raise UserError(
            f"This model cannot be exported: torch cannot convert its network to ONNX ({type(cause).__name__}: "
            f"{first_line:.200}). A plug-in's `forward` must not branch on a tensor's values or call numpy."
        ) from error
    assert program is not None
    return program.model


def bind_weights(traced: ir.Model, module: nn.Module) -> ir.Graph:
    """Return an optimized copy of `traced` with the weights of `module`, which has the traced module's architecture."""
    model = traced.clone()
    for name, tensor in module.state_dict(prefix="module.").items():  # as `_FunctionModule` names them
        if name in model.graph.initializers:
            model.graph.initializers[name].const_value = ir.Tensor(tensor.contiguous().numpy())
    with _suppress_diagnostics():
        return onnxscript.optimizer.optimize(model).graph
