"""A symbolic array that records numpy operations as ONNX nodes, so that numpy code can define a graph."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

if TYPE_CHECKING:
    from sser_hpc.graphs.builder import GraphBuilder

# `floor_divide` and `remainder` are for non-negative integers, and the bitwise functions for booleans.
_ARITHMETIC_OPERATORS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "floor_divide": "Div",
    "remainder": "Mod",
    "power": "Pow",
    "matmul": "MatMul",
    "maximum": "Max",
    "minimum": "Min",
    "absolute": "Abs",
    "sqrt": "Sqrt",
    "log": "Log",
    "arcsinh": "Asinh",
}
_BOOLEAN_OPERATORS = {
    "equal": "Equal",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "bitwise_and": "And",
    "bitwise_or": "Or",
    "invert": "Not",
}
_ArrayBase: Any = NDArrayOperatorsMixin  # so that a type checker accepts a GraphArray as an ndarray


class GraphArray(_ArrayBase):
    """The `value` of `dtype` in `graph`. Its methods behave as numpy's, but its shape is known only at run time.

    Nothing is promoted: a constant operand takes the dtype of the symbolic one.
    """

    def __init__(self, graph: "GraphBuilder", value: ir.Value, dtype: DTypeLike) -> None:
        self.graph = graph
        self.value = value
        self.dtype = np.dtype(dtype)
        value.dtype = ir.DataType.from_numpy(self.dtype)

    def __bool__(self) -> bool:
        raise TypeError("A GraphArray has no truth value. Use np.where or GraphBuilder.select_branch.")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__" or options:
            return NotImplemented
        if name in _BOOLEAN_OPERATORS:
            return self.graph.add_node(_BOOLEAN_OPERATORS[name], *self._convert_operands(operands), dtype=bool)
        if name in _ARITHMETIC_OPERATORS:
            return self.graph.add_node(_ARITHMETIC_OPERATORS[name], *self._convert_operands(operands))
        return NotImplemented

    def __array_function__(self, function: Callable[..., Any], types: Any, arguments: Any, options: Any) -> Any:
        implementations: dict[Callable[..., Any], Callable[..., GraphArray]] = {
            np.concatenate: self._concatenate,
            np.append: lambda *arrays: self._concatenate([array.reshape(-1) for array in arrays]),
            np.where: self._select_elements,
            np.pad: self._pad,
        }
        return implementations[function](*arguments, **options) if function in implementations else NotImplemented

    def _convert_operands(self, operands: Any) -> list["GraphArray"]:
        dtype = next(operand.dtype for operand in operands if isinstance(operand, GraphArray))
        return [
            operand
            if isinstance(operand, GraphArray)
            else self.graph.add_constant(np.asarray(operand).astype(dtype, casting="same_kind"))
            for operand in operands
        ]

    def _build_index_vector(self, *indices: Any) -> Any:
        if not any(isinstance(index, GraphArray) for index in indices):
            return np.array(indices, np.int64)
        return self._concatenate([index.reshape(1) for index in self._convert_operands(indices)])

    def _concatenate(self, arrays: Any, axis: int = 0) -> "GraphArray":
        return self.graph.add_node("Concat", *self._convert_operands(arrays), axis=axis)

    def _select_elements(self, condition: "GraphArray", *choices: Any) -> "GraphArray":
        true_values, false_values = self._convert_operands(choices)
        return self.graph.add_node("Where", condition, true_values, false_values, dtype=true_values.dtype)

    def _pad(self, vector: "GraphArray", widths: tuple[Any, Any], mode: str = "constant") -> "GraphArray":
        return self.graph.add_node("Pad", vector, self._build_index_vector(*widths), mode=mode)

    def __getitem__(self, key: Any) -> "GraphArray":
        """Index by None, slices without a step, integers and, as the last entry of `key`, an integer array."""
        result = self
        axis = 0
        for index in key if isinstance(key, tuple) else (key,):
            if index is None:
                result = self.graph.add_node("Unsqueeze", result, np.array([axis]))
            elif not isinstance(index, slice):
                result = self.graph.add_node("Gather", result, index, axis=axis)
                continue
            elif index.start is not None or index.stop is not None:
                start = self._build_index_vector(0 if index.start is None else index.start)
                stop = self._build_index_vector(np.iinfo(np.int64).max if index.stop is None else index.stop)
                result = self.graph.add_node("Slice", result, start, stop, np.array([axis]))
            axis += 1
        return result

    def count_rows(self) -> "GraphArray":
        """Return the length of the first axis, as a scalar."""
        return self.graph.add_node("Shape", self, dtype=np.int64)[0]

    def astype(self, dtype: DTypeLike, copy: bool = True) -> "GraphArray":
        if self.dtype == dtype:
            return self
        return self.graph.add_node("Cast", self, to=ir.DataType.from_numpy(np.dtype(dtype)), dtype=dtype)

    def reshape(self, *shape: Any) -> "GraphArray":
        return self.graph.add_node("Reshape", self, self._build_index_vector(*shape), allowzero=1)

    def _reduce(self, operator: str, axis: int | None, keepdims: bool) -> "GraphArray":
        axes = [] if axis is None else [np.array([axis])]
        return self.graph.add_node(operator, self, *axes, keepdims=int(keepdims))

    def sum(self, axis: int | None = None, keepdims: bool = False) -> "GraphArray":
        return self.astype(np.int64 if self.dtype == bool else self.dtype)._reduce("ReduceSum", axis, keepdims)

    def mean(self, axis: int | None = None, keepdims: bool = False, dtype: DTypeLike | None = None) -> "GraphArray":
        return self.astype(dtype or self.dtype)._reduce("ReduceMean", axis, keepdims)

    def std(self, axis: int | None = None, keepdims: bool = False) -> "GraphArray":
        deviations = self - self.mean(axis, keepdims=True)
        return np.sqrt((deviations * deviations).mean(axis, keepdims))

    def max(self, axis: int | None = None, keepdims: bool = False) -> "GraphArray":
        return self._reduce("ReduceMax", axis, keepdims)

    def min(self, axis: int | None = None, keepdims: bool = False) -> "GraphArray":
        return self._reduce("ReduceMin", axis, keepdims)

    def any(self, axis: int | None = None) -> "GraphArray":
        return self.graph.add_node("Greater", self.sum(axis), 0, dtype=bool)

    def argmax(self) -> "GraphArray":
        """Return the index of a vector's first maximum."""
        return self.graph.add_node("ArgMax", self, keepdims=0, dtype=np.int64)

    def cumsum(self) -> "GraphArray":
        """Return the cumulative count of a boolean vector."""
        return self.graph.add_node("CumSum", self.astype(np.int64), 0)

    def softmax(self, dim: int) -> "GraphArray":
        """Apply the softmax along `dim`, as a tensor's method does."""
        return self.graph.add_node("Softmax", self, axis=dim)
