"""What a run says while it works. A phase is text, and its class tells the few that are treated differently."""

from collections.abc import Callable

# It gets the phase, and the number of builds so far.
Progress = Callable[[str, int], None]


class Loading(str):
    """A phase in which there is nothing to save yet, so that Ctrl-C ends the run at once."""


class Suspicion(str):
    """A first result, which stays on the screen."""


def suspicion(node: object) -> Suspicion:
    return Suspicion(f"Likely at fault, not yet confirmed: {node!r}")
