"""The errors that users can catch."""

from __future__ import annotations


class AntflowError(Exception):
    """The base of every error that this package raises."""


class ConfigurationError(AntflowError, ValueError):
    """An option, a setting or a call's limits cannot work. The message says how to fix it."""


class StoreUnavailable(AntflowError):
    """The store cannot be reached, or refuses to do its work."""

    def __init__(self, message: str, transient: bool = True) -> None:
        super().__init__(message)
        #: False when waiting will not help, as with a wrong password.
        self.transient = transient


class StoreUpgrading(StoreUnavailable):
    """The store has an older format, which is changed once no older process uses it."""


class WaitTimeout(AntflowError):
    """A permit did not come in time."""

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        # Result backends rebuild an exception from `args`, so both go there.
        super().__init__(message, retry_after)
        #: Seconds after which another try is worthwhile; suits `Snooze`.
        self.retry_after = retry_after

    def __str__(self) -> str:
        return str(self.args[0])


class LeaseLost(AntflowError):
    """A permit was taken back while its block ran, so someone else may have held it too."""


class TooManyDeliveries(AntflowError):
    """A call was cut short `max_deliveries` times in a row, and is not started again."""


class CallDropped(AntflowError):
    """`on_conflict` or an operator dropped a call that was waiting in its caller's thread."""
