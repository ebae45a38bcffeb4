"""How a store fails. The texts are ours: a driver's may quote a payload, cookie or password."""

import os
import ssl


class StoreUnavailable(Exception):
    """A call failed or timed out. It may still have taken effect."""


class StoreMisconfigured(StoreUnavailable):
    """Waiting will not help: a setting, a credential or the schema is wrong."""


def network_failure(store: str, error: BaseException) -> StoreUnavailable:
    """Describe a failure by the operating system's or TLS's reason, or else by its type."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return StoreMisconfigured(f"{store}: certificate not trusted: {cause.verify_message}")
        if isinstance(cause, TimeoutError):
            return StoreUnavailable(f"{store}: no answer in time")
        if isinstance(cause, OSError) and cause.errno:
            from_system = cause.errno > 0 and not isinstance(cause, ssl.SSLError)
            reason = os.strerror(cause.errno) if from_system else cause.strerror
            return StoreUnavailable(f"{store}: {reason}")
        cause = cause.__cause__ or cause.__context__
    return StoreUnavailable(f"{store}: {type(error).__name__}")
