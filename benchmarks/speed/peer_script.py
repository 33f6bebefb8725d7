"""What a user of DeepCTR-Torch would run on the built-in log, in Parquet. It neither validates nor saves."""

import sys
from unittest.mock import patch

import pandas as pd

from benchmarks.prepare import recipe

# About as many as early stopping allows our towers on 10,000 rows.
EPOCHS = 7

if __name__ == "__main__":
    # On import it starts a thread that asks PyPI for its latest version.
    with patch("threading.Thread.start"):
        from deepctr_torch import inputs, models

    frame, numbers = pd.read_parquet(sys.argv[1]), ["price", "recency"]
    ids = [name for name in frame if name not in ("click", *numbers)]
    train, _ = recipe(frame.astype(dict.fromkeys(ids, str)), ids, numbers)
    columns = [inputs.SparseFeat(name, frame[name].nunique() + 1, 16) for name in ids]
    columns += [inputs.DenseFeat(name) for name in numbers]
    for model in (models.AFN([], columns, 24, (256, 64)), models.WDL([], columns, dnn_use_bn=True)):
        model.compile("adam", "binary_crossentropy")
        model.fit(
            {name: train[name].to_numpy() for name in train}, train["click"].to_numpy(copy=True), 128, EPOCHS, verbose=0
        )
