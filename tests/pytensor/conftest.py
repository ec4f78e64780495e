import pytensor
import pytest


@pytest.fixture(autouse=True)
def no_native_references():
    """References and inner graphs run in Python: building them with Numba or C takes minutes."""
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield
