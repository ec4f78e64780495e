"""The Rewrites tab. Its script asks `views.graph.steps` for each step."""

from inspector.model import Compilation
from inspector.model.steps import routes
from inspector.views.panels.base import TABS, Tab


def _count(compilation: Compilation) -> int:
    return len(routes(compilation.stages))


TABS[
    Tab(
        "rewrites",
        11,
        _count,
        scope="script",
        with_stages=True,
        shows_count=False,
        about="What each compiler pass changed",
    )
] = list
