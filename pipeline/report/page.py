"""The report as one page, which loads nothing and runs nothing."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pipeline.objectives.task import Task
from pipeline.report import charts, summary


def render(findings: Mapping[str, Any], task: Task) -> str:
    templates = Environment(
        loader=PackageLoader("pipeline.report", ""), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )

    def chart(name: str, part: Any, **options: Any) -> Markup:
        return Markup(charts.svg(partial(getattr(charts, name), **options), part))

    return templates.get_template("report.html").render(
        **findings, chart=chart, task=task, summary=summary, shown_bars=charts.SHOWN_BARS
    )
