"""Has nbval compare what the tutorials print, and not their pictures or torch's warnings."""


def pytest_collectstart(collector):
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("text/html", "image/svg+xml", "stderr")
