"""Describing Redis's errors in our own words, since its texts may quote a key with a cookie."""

import re

from redis import exceptions

from bridge.store.errors import LOGIN_REFUSED, StoreMisconfigured, StoreUnavailable, network_failure

IS_A_CLUSTER = "it is a Redis Cluster, so the URL must be redis+cluster://host:port,host:port"


class ClusterDown(StoreUnavailable):
    """Unless told otherwise, all masters refuse commands while any slot has no master."""


# Patterns for the start of an error: its code, such as NOPERM, and then its text.
_MISCONFIGURED = {
    r"NOPERM .*to run the '([a-z|]+)' command": "this user may not run {}",
    r"NOPERM .*channel": "this user may not use the bridge's channels",
    r"NOPERM": "this user may not use a key that the bridge needs",
    r"ERR (The user executing the script|ACL failure in script)": (
        "this user may not use a command, key or channel that the bridge's scripts need"
    ),
    r"ERR unknown command .([A-Z]+)\b": "the server has no command {}; is it the right server?",
    r"ERR DB index": "that database number does not exist",
    r"ERR SELECT is not allowed in cluster": IS_A_CLUSTER,
    r"ERR This instance has cluster support disabled": (
        "it is not a cluster, so the URL must begin redis:// or rediss://"
    ),
    r"DENIED": "it is in protected mode, and accepts only local connections",
}
_UNAVAILABLE = {
    r"READONLY": "cannot be written: it is a replica",
    r"OOM": "cannot be written: it is out of memory",
    r"MISCONF": "cannot be written: it cannot save to disk",
    r"NOREPLICAS": "cannot be written: too few replicas",
    r"MOVED": "a slot has moved to another master",
    r"ASK|TRYAGAIN": "a slot is moving to another master",
    r"UNREACHABLE": "a master of the cluster cannot be reached",
    r"LOADING": "it is loading its data",
    r"BUSY": "it is busy with a script",
    r"WRONGTYPE": "a key holds another type of value than expected",
    r"ERR max number of clients": "it has too many clients",
    r" Connection closed by server": "the server closed the connection",
    r"([A-Z]{3,})\b": "it refused a command with {}",
}


def describe(name: str, error: BaseException, expects_cluster: bool = False) -> StoreUnavailable:
    if isinstance(error, exceptions.AuthenticationError):
        return StoreMisconfigured(f"{name}: {LOGIN_REFUSED}")
    if isinstance(error, exceptions.MovedError) and not expects_cluster:
        return StoreMisconfigured(f"{name}: {IS_A_CLUSTER}")
    if isinstance(error, exceptions.ClusterDownError):
        return ClusterDown(f"{name}: the cluster is down")
    # redis-py takes the code off the texts of some errors, and leaves it on others.
    code = getattr(error, "status_code", None) or ""
    text = f"{code} {str(error).removeprefix(code).lstrip()}"
    for failure, reasons in (StoreMisconfigured, _MISCONFIGURED), (StoreUnavailable, _UNAVAILABLE):
        for pattern, reason in reasons.items():
            if found := re.match(pattern, text):
                return failure(f"{name}: {reason.format(*map(str.upper, found.groups()))}")
    return network_failure(name, error)
