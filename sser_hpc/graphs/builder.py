"""Composing an ONNX model from numpy operations, control flow and traced networks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from sser_hpc.graphs.array import GraphArray
from sser_hpc.graphs.tracing import OPSET_VERSION, bind_weights, trace_function

_IR_VERSION = 9  # the first with OPSET_VERSION


def _create_graph(inputs: Sequence[ir.Value] = ()) -> ir.Graph:
    return ir.Graph(inputs, [], nodes=[], opset_imports={"": OPSET_VERSION}, name="graph")


def _clear_provenance(graph: ir.Graph) -> None:
    """Number the nodes and inner values of `graph`, and drop the stack traces and paths that tracing recorded.

    Their shapes are dropped too, since separate traces give the same symbol to different lengths.
    """
    interface = {*graph.inputs, *graph.outputs}
    values = list(graph.initializers.values())
    for index, node in enumerate(graph.all_nodes()):
        node.name = f"node_{index}"
        node.doc_string = None
        node.metadata_props.clear()
        values += node.outputs
    for subgraph in graph.subgraphs():
        subgraph.metadata_props.clear()
        values += [*subgraph.inputs, *subgraph.initializers.values()]
    for index, value in enumerate(values):
        value.metadata_props.clear()
        if value not in interface:
            value.name = f"value_{index}"
        if value not in interface and value.producer() is not None:
            value.shape = None


class GraphBuilder:
    """An ONNX graph under construction. Its arrays are `GraphArray`s, and any other operand becomes a constant."""

    def __init__(self) -> None:
        self._main_graph = _create_graph()
        self._current_graph = self._main_graph  # or the branch or loop body that is being built
        self._traces: dict[str, ir.Model] = {}  # by `trace_key`

    def add_input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> GraphArray:
        """Add the input `name` of `dtype`. A string in `shape` names an axis of variable length."""
        array = GraphArray(self, ir.Value(name=name, shape=ir.Shape(shape)), dtype)
        self._main_graph.inputs.append(array.value)
        return array

    def _register_initializer(self, value: ir.Value) -> None:
        value.name = f"constant_{len(self._main_graph.initializers)}"
        self._main_graph.register_initializer(value)

    def add_constant(self, values: Any) -> GraphArray:
        """Add the array or scalar `values`."""
        array = np.asarray(values)
        value = ir.Value(shape=ir.Shape(array.shape), const_value=ir.Tensor(array))
        self._register_initializer(value)
        return GraphArray(self, value, array.dtype)

    def _append_node(
        self, operator: str, inputs: Sequence[Any], output_count: int = 1, **attributes: Any
    ) -> Sequence[ir.Value]:
        operands = [
            item if isinstance(item, GraphArray | ir.Value | None) else self.add_constant(item) for item in inputs
        ]
        values = [operand.value if isinstance(operand, GraphArray) else operand for operand in operands]
        node = ir.node(operator, values, attributes, num_outputs=output_count)
        self._current_graph.append(node)
        return node.outputs

    def add_node(self, operator: str, *inputs: Any, dtype: DTypeLike | None = None, **attributes: Any) -> GraphArray:
        """Return the output of the ONNX `operator` for `inputs`. Its `dtype` is by default that of the first input."""
        return GraphArray(self, self._append_node(operator, inputs, **attributes)[0], dtype or inputs[0].dtype)

    def build_range(self, stop: Any) -> GraphArray:
        """Return the integers from 0 up to the scalar `stop`."""
        return self.add_node("Range", 0, stop, 1, dtype=np.int64)

    def select_smallest(self, array: GraphArray, count: Any) -> GraphArray:
        """Return the `count` smallest values along the last axis of `array`, in ascending order."""
        count_vector = self.add_node("Reshape", count, [1], dtype=np.int64)
        return GraphArray(self, self._append_node("TopK", [array, count_vector], 2, largest=0)[0], array.dtype)

    def _build_subgraph(self, inputs: Sequence[ir.Value], build_outputs: Callable[[], Sequence[ir.Value]]) -> ir.Graph:
        outer_graph = self._current_graph
        subgraph = self._current_graph = _create_graph(inputs)
        for value in build_outputs():
            [output] = self._append_node("Identity", [value])  # a subgraph must produce its outputs
            output.type = value.type
            subgraph.outputs.append(output)
        self._current_graph = outer_graph
        return subgraph

    def select_branch(self, condition: Any, build_result: Callable[[], GraphArray], default: GraphArray) -> GraphArray:
        """Return the result of `build_result`, which runs only if the scalar `condition` holds, or else `default`."""
        then_branch = self._build_subgraph([], lambda: [build_result().value])
        else_branch = self._build_subgraph([], lambda: [default.value])
        return self.add_node("If", condition, dtype=default.dtype, then_branch=then_branch, else_branch=else_branch)

    def map_range(self, build_rows: Callable[[GraphArray], Sequence[GraphArray]], count: Any) -> list[GraphArray]:
        """Call `build_rows(index)` in a loop of `count` iterations, and concatenate each of its float32 results."""
        index = GraphArray(self, ir.Value(shape=ir.Shape([])), np.int64)
        condition = GraphArray(self, ir.Value(shape=ir.Shape([])), bool)

        def build_outputs() -> list[ir.Value]:
            outputs = [condition.value]
            for rows in build_rows(index):
                sequence = ir.Value(type=ir.SequenceType(ir.TensorType(ir.DataType.FLOAT)))
                self._current_graph.inputs.append(sequence)
                outputs += self._append_node("SequenceInsert", [sequence, rows])
                outputs[-1].type = sequence.type
            return outputs

        body = self._build_subgraph([index.value, condition.value], build_outputs)
        empty_sequences = [self._append_node("SequenceEmpty", [])[0] for _ in body.outputs[1:]]
        sequences = self._append_node("Loop", [count, True, *empty_sequences], len(empty_sequences), body=body)
        return [self.add_node("ConcatFromSequence", sequence, dtype=np.float32, axis=0) for sequence in sequences]

    def map_segments(
        self, build_rows: Callable[[GraphArray], Sequence[GraphArray]], rows: Any, max_length: int
    ) -> list[GraphArray]:
        """Apply `map_range` to the fewest segments of at most `max_length` that `np.array_split` makes of `rows`."""
        row_count = rows.count_rows()
        segment_count = (row_count + max_length - 1) // max_length

        def get_start(index: Any) -> GraphArray:
            return index * (row_count // segment_count) + np.minimum(index, row_count % segment_count)

        return self.map_range(lambda index: build_rows(rows[get_start(index) : get_start(index + 1)]), segment_count)

    def add_network(
        self,
        function: Callable[..., Sequence[Tensor]],
        module: nn.Module,
        inputs: Sequence[Any],
        examples: Sequence[Tensor],
        *,
        has_variable_rows: bool = False,
        trace_key: str | None = None,
    ) -> list[GraphArray]:
        """Return the float32 outputs of `function` for `inputs`. The other arguments are those of `trace_function`.

        Tracing takes seconds, so calls with the same `trace_key` share one trace. They must differ only in weights.
        """
        model = self._traces.get(trace_key) if trace_key else None
        if model is None:
            model = trace_function(function, module, examples, has_variable_rows=has_variable_rows)
        if trace_key:
            self._traces[trace_key] = model
        traced = bind_weights(model, module)
        outputs = list(traced.outputs)
        traced.outputs.clear()
        for array, example, value in zip(inputs, examples, traced.inputs, strict=True):
            shape = (-1, *example.shape[1:]) if has_variable_rows else example.shape
            value.replace_all_uses_with(array.reshape(*shape).value)  # onnxruntime optimizes by the static shapes
        for name in list(traced.initializers):
            self._register_initializer(traced.initializers.pop(name))
        nodes = list(traced)
        traced.remove(nodes)
        self._current_graph.extend(nodes)
        return [GraphArray(self, value, np.float32) for value in outputs]

    def build_model(self, name: str, output: Any, shape: Sequence[int | str], metadata: Mapping[str, str]) -> ir.Model:
        """Return the model with `metadata` whose only output is `output`, with `name` and `shape`."""
        value = self.add_node("Identity", output).value
        value.name = name
        value.shape = ir.Shape(shape)
        self._main_graph.outputs.append(value)
        model = ir.Model(self._main_graph, ir_version=_IR_VERSION, metadata_props=dict(metadata))
        passes.RemoveUnusedNodesPass()(model)
        # The members of an ensemble, and a fine-tuned encoder and its probe, have frozen weights in common.
        passes.DeduplicateHashedInitializersPass()(model)
        _clear_provenance(model.graph)
        return model
