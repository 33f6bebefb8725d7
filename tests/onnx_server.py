"""A server that follows docs/onnx.md, with nothing but ONNX Runtime and NumPy. It scores the columns on stdin."""

import json
import sys

import numpy as np
import onnxruntime

MISSING = -(2**63)
# By type: NumPy's, a missing cell, and a missing item.
TYPES = {
    "tensor(string)": (object, "", "null"),
    "tensor(int64)": (np.int64, MISSING, MISSING + 1),
    "tensor(double)": (np.float64, np.nan, np.nan),
}


def feed(given, cells):
    dtype, missing, missing_item = TYPES[given.type]
    if len(given.shape) == 1:
        return np.array([missing if cell is None else cell for cell in cells], dtype)
    lists = [[missing_item if item in (None, "") else item for item in cell or []] for cell in cells]
    width = given.shape[1] if isinstance(given.shape[1], int) else max(map(len, lists), default=0)
    return np.array([items + [missing] * (width - len(items)) for items in lists], dtype).reshape(len(cells), width)


session, answers = onnxruntime.InferenceSession(sys.argv[1]), []
for columns in json.load(sys.stdin):
    outputs = session.run(None, {given.name: feed(given, columns[given.name]) for given in session.get_inputs()})
    answers.append({one.name: scores.tolist() for one, scores in zip(session.get_outputs(), outputs, strict=True)})
assert not {"torch", "pyarrow", "pipeline", "onnx"} & sys.modules.keys()
json.dump(answers, sys.stdout)
