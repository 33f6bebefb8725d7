"""The report as one page, which loads nothing and runs nothing."""

from collections.abc import Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pipeline.report import charts


def render(findings: Mapping[str, Any]) -> str:
    templates = Environment(
        loader=PackageLoader("pipeline.report", ""), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )

    def chart(name: str, part: Any) -> Markup:
        return Markup(charts.svg(getattr(charts, name), part))

    return templates.get_template("report.html").render(**findings, chart=chart, shown_bars=charts.SHOWN_BARS)
