"""The `afnplus` command. It imports nothing heavy, so that help is instant."""

import runpy
import sys

from pipeline.errors import UserError, did_you_mean

JOBS = {
    "fit": "prepare, train, combine and evaluate: from raw logs to an exported model",
    "prepare": "infer the schema, fit encoders, write shuffled shards",
    "train": "train each tower on the prepared data",
    "combine": "fit the blend of the trained towers",
    "evaluate": "measure towers and blend, and export the model",
    "predict": "score raw files with an exported model",
    "export": "write a model as one ONNX graph, which takes raw values",
    "retrain": "train on a day of a log, gate the model, and promote it in a registry",
    "backtest": "replay a log's last days as retrain would, and score each next day",
    "models": "list, promote and roll back a registry's versions",
    "compare": "train several models over seeds on one prepared data set, and tabulate them",
    "plan": "show how the tables would be sharded on a described cluster",
}

USAGE = """\
usage: afnplus JOB [SETTING=VALUE ...]

jobs:
{jobs}

examples:
  afnplus fit                                   (on a built-in synthetic click log)
  afnplus fit data.train=clicks.csv data.label=click run.dir=runs/a
  afnplus predict model=runs/a/model input=new.parquet output=scores 'keep=[request_id]'

`afnplus JOB --help` lists a job's settings.\
""".format(jobs="\n".join(f"  {name:<10}{summary}" for name, summary in JOBS.items()))


def main() -> None:
    job = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if job in ("-h", "--help"):
        print(USAGE)
    elif job in JOBS:
        runpy.run_module(f"jobs.{job}", run_name="__main__")
    else:
        print(f"afnplus: There is no job {job!r}.{did_you_mean(job, JOBS)} See afnplus --help.", file=sys.stderr)
        sys.exit(UserError.EXIT_CODE)
