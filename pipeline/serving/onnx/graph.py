"""Writing ONNX nodes as calls."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from pipeline.errors import UserError

# The first with string operators; and the first whose LabelEncoder takes tensors.
OPSET, ML_OPSET, IR_VERSION = 20, 4, 10
# Protocol Buffers' limit, less room for the nodes.
MAX_GRAPH_BYTES = 2**31 - 2**25
# Of every name but those of the inputs and outputs.
PREFIX = "afnplus/"
TYPES = {"string": TensorProto.STRING, "int64": TensorProto.INT64, "double": TensorProto.DOUBLE}


class Value(str):
    """The name of a tensor. Any other argument of an operator is a constant."""


class Graph:
    """`graph.Add(x, 1)` adds that operator's node, and gives its output. Keywords are its attributes."""

    def __init__(self) -> None:
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("ai.onnx.ml", ML_OPSET)]
        self.model = helper.make_model(
            onnx.GraphProto(name="afnplus"), opset_imports=opsets, ir_version=IR_VERSION, producer_name="afnplus"
        )
        self.proto, self._names, self._lookup_bytes = self.model.graph, 0, 0

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        return lambda *inputs, **attributes: self.node(operator, inputs, **attributes)[0]

    def node(self, operator: str, inputs: Sequence[Any], outputs: int = 1, **attributes: Any) -> list[Value]:
        given = [one if isinstance(one, Value) else self.constant(one) for one in inputs]
        names = [self.new_name() for _ in range(outputs)]
        self.proto.node.append(helper.make_node(operator, given, names, names[0], **attributes))
        return names

    def new_name(self) -> Value:
        self._names += 1
        return Value(f"{PREFIX}{self._names}")

    def constant(self, value: Any) -> Value:
        self.proto.initializer.append(_tensor(value, name := self.new_name()))
        return name

    def input(self, name: str, kind: str, shape: Sequence[int | str]) -> Value:
        self.proto.input.append(helper.make_tensor_value_info(name, TYPES[kind], shape))
        return Value(name)

    def output(self, name: str, value: Value) -> None:
        self.name(value, name)
        self.proto.output.append(helper.make_tensor_value_info(name, TensorProto.DOUBLE, ["rows"]))

    def name(self, value: Value, name: str) -> None:
        self.proto.node.append(helper.make_node("Identity", [value], [name]))

    def cast(self, value: Value, dtype: type) -> Value:
        return self.Cast(value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def stack(self, columns: Sequence[Value]) -> Value:
        """Of [rows] each: [columns, rows]."""
        return self.Reshape(self.Concat(*columns, axis=0) if len(columns) > 1 else columns[0], [len(columns), -1])

    def count(self, flags: Value) -> Value:
        """Along the last axis."""
        return self.ReduceSum(self.cast(flags, np.int64), [-1], keepdims=0)

    def look_up(self, queries: Value, keys: NDArray, values: NDArray, default: Any) -> Value:
        tensors = {"keys": keys, "values": values, "default": np.array([default], values.dtype)}
        attributes = {f"{name}_tensor": _tensor(array, name) for name, array in tensors.items()}
        self._lookup_bytes += sum(map(TensorProto.ByteSize, attributes.values()))
        if self._lookup_bytes > MAX_GRAPH_BYTES:
            raise UserError(
                "The vocabularies take more than the 2 GB that an ONNX graph can hold. List the largest columns of "
                "text in onnx.keys, or train with them in data.hashed."
            )
        return self.LabelEncoder(queries, domain="ai.onnx.ml", **attributes)

    def search(self, numbers: Value, edges: Sequence[NDArray[np.float64]]) -> Value:
        """`numbers` is [columns, rows]. How many of its column's ascending edges each has reached; none for NaN.

        In two steps, each among the root of their number.
        """
        side = math.isqrt(max(map(len, edges))) + 2
        padded = np.array([np.pad(own, (0, side**2 - len(own)), constant_values=np.nan) for own in edges])
        reached = partial(self.GreaterOrEqual, self.Unsqueeze(numbers, [2]))
        runs = self.count(reached(padded[:, None, side - 1 :: side]))
        run = self.Gather(padded.reshape(-1, side), self.Add(runs, side * np.arange(len(edges))[:, None]))
        return self.Add(self.Mul(runs, side), self.count(reached(run)))


def _tensor(value: Any, name: str) -> TensorProto:
    array = np.asarray(value)
    return numpy_helper.from_array(array.astype(object) if array.dtype.kind == "U" else array, name)
