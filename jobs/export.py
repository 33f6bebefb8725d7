"""Writes a model as one ONNX graph, which takes raw values."""

from jobs.launch import launch
from pipeline.settings.export import ExportSettings


def run(settings: ExportSettings) -> None:
    from pipeline.stages.export import export

    export(settings)


if __name__ == "__main__":
    launch("export", ExportSettings, run)
