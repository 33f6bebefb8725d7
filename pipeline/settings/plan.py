"""The settings of `plan`."""

from typing import Annotated

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
)

from pipeline.settings.fit import FitSettings
from pipeline.settings.section import Section, TableRows, Text

GB = 10**9


class SchemaSettings(Section):
    tables: dict[Text, TableRows]
    rows: PositiveInt


class NodeSettings(Section):
    workers: PositiveInt
    gpu_memory_gb: PositiveFloat
    memory_gb: PositiveFloat


class PlanSettings(FitSettings):
    # pydantic has a use for the plain name.
    schema_: Annotated[SchemaSettings, Field(alias="schema")]
    node: NodeSettings
