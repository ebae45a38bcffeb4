"""How a store fails. The texts are ours: a driver's may quote a payload, cookie or password."""

from collections.abc import Sequence
from time import monotonic

from bridge.logs import log
from bridge.network_errors import describe_network_error, untrusted_certificate

LOG_INTERVAL = 10.0
LOGIN_REFUSED = (
    "the user or password was refused or is missing "
    "(percent-encode special characters in a password, such as % as %25)"
)

_REMEMBERED_SECONDS = 60.0
_logged_at: dict[str, float] = {}
_failed_at: dict[str, float] = {}


class StoreUnavailable(Exception):
    """A call failed or timed out. It may still have taken effect."""


class Abandoned(Exception):
    """A call was not made, because its caller had gone."""


class StoreMisconfigured(StoreUnavailable):
    """Waiting will not help: a setting, a credential or the schema is wrong."""


def network_failure(store: str, error: BaseException) -> StoreUnavailable:
    """Describe a failure by the operating system's or TLS's reason, or else by its type."""
    kind = StoreMisconfigured if untrusted_certificate(error) else StoreUnavailable
    return kind(f"{store}: {describe_network_error(error) or type(error).__name__}")


def all_failed(store: str, failures: Sequence[StoreUnavailable]) -> StoreUnavailable:
    """One failure for a URL's several hosts. Waiting may help if it may help with any of them."""
    is_final = all(isinstance(failure, StoreMisconfigured) for failure in failures)
    reasons = "; ".join(sorted(map(str, failures)))
    return (StoreMisconfigured if is_final else StoreUnavailable)(f"{store}: {reasons}")


def log_failure(failure: StoreUnavailable) -> None:
    """Log each distinct reason at most once in `LOG_INTERVAL`."""
    reason, now = str(failure), monotonic()
    for old in [old for old, at in _failed_at.items() if now - at >= _REMEMBERED_SECONDS]:
        del _failed_at[old], _logged_at[old]
    _failed_at[reason] = now
    if reason not in _logged_at or now - _logged_at[reason] >= LOG_INTERVAL:
        _logged_at[reason] = now
        log.warning("store.failed", reason=reason)


def recent_failures(seconds: float) -> list[str]:
    """The distinct reasons, each of which names its store."""
    return sorted(reason for reason, at in _failed_at.items() if monotonic() - at < seconds)
