"""The settings of `export`."""

from typing import Literal

from pipeline.settings.section import Location, Section, Text

type TableType = Literal["fp32", "fp16", "int8"]


class OnnxSettings(Section):
    tables: TableType
    keys: list[Text]


class ExportSettings(Section):
    model: Location
    output: Location
    input: Location | None
    overwrite: bool
    onnx: OnnxSettings
