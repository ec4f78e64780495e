"""The options behind `%config Inspector.<name>`."""

from traitlets import Int, Unicode
from traitlets.config import Configurable


class Inspector(Configurable):
    """Options that hold for the whole process."""

    device = Unicode(
        None, allow_none=True, help="The default device of mode, jit and explore."
    ).tag(config=True)
    max_compilations = Int(
        200, min=1, help="How many of a recording's newest compilations keep graphs and guards."
    ).tag(config=True)


settings = Inspector()
