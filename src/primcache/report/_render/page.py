"""The report as one HTML page that loads nothing and runs no script."""

from __future__ import annotations

from typing import Any

import jinja2

from primcache.report._analyse.finding import duration
from primcache.report._render import charts
from primcache.report._render.wording import counts, printable


def render_html(figures: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(duration=duration, printable=printable)
    caches = figures["caches"]
    return environment.get_template("page.html.jinja").render(
        figures,
        counts=counts(figures),
        charts=[charts.misses_chart(caches), charts.capacity_chart(caches)],
        left=charts.LEFT,
        right=charts.RIGHT,
        bottom=charts.BOTTOM,
    )
