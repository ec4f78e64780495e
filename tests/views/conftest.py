import pytest


# By module, because Playwright keeps an event loop running that other tests must not meet.
@pytest.fixture(scope="module")
def browser(need):
    from view_browser import chromium

    with chromium(need) as started:
        yield started


@pytest.fixture
def page(browser):
    from view_browser import Watched

    watched = Watched(browser)
    yield watched.page
    watched.page.close()
    assert watched.complaints == []
