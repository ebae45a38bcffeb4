"""Reading a store's URL, so that no part of a password can be taken for a host or be shown."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, quote, urlencode

from bridge.store.errors import StoreMisconfigured

_split = re.compile(r"([^:]*)://([^/?]*)([^?]*)\??(.*)", re.DOTALL).fullmatch
_host_and_port = re.compile(r"(\[[\w:.%]+\]|[^\[\]:\s]*)(?::([0-9]{0,5}))?").fullmatch
# After the hosts, an @ is valid only in the value of one of these parameters.
_may_hold_at_sign = re.compile(
    r"(sentinel_)?(user|username|password)|\w+name|database|host|options|pa(th|ssfile)|ssl\w+"
).fullmatch
_FILE_PARAMETERS = (
    *("sslrootcert", "sslcert", "sslkey", "sslcrl"),
    *("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"),
)


@dataclass(repr=False)
class StoreUrl:
    store: str  # What messages call it.
    scheme: str
    login: str  # Percent-encoded, with its closing @; or empty.
    hosts: list[str]  # Each with its port, if it has one.
    path: str
    parameters: dict[str, str]

    def for_host(self, host: str, /, **changes: str) -> str:
        query = urlencode(self.parameters | changes, errors="surrogateescape")
        return f"{self.scheme}://{self.login}{host}{self.path}?{query}"

    def refused_parameter(self, error: BaseException) -> StoreMisconfigured:
        """Name the parameter that an error mentions, since the error's own text is not safe."""
        if any("password" in name for name in self.parameters):
            # What looks like a parameter's name may be the rest of that password.
            return StoreMisconfigured(
                f"{self.store}: the URL has an unsupported parameter or value; "
                "in a password given as a parameter, write & as %26"
            )
        words = re.findall(r"[\w.-]+", str(error).lower())
        named = [name for name in self.parameters if name.lower() in words]
        what = f"the URL's parameter {named[0]}" if named else "a parameter of the URL"
        return StoreMisconfigured(f"{self.store}: {what} is not supported, or has a bad value")

    def unreadable_file(self) -> StoreMisconfigured | None:
        for name in _FILE_PARAMETERS:
            try:
                if name in self.parameters:
                    open(self.parameters[name], "rb").close()
            except OSError as error:
                return StoreMisconfigured(
                    f"{self.store}: the file in {name} cannot be read: {error.strerror}"
                )
        return None


def read_url(store: str, text: str) -> StoreUrl:
    """Raises `StoreMisconfigured`.

    A password may hold any character except /, ? and #. Those end the host part of a URL, so what
    came before them would pass for a host and port, and the rest for a database or a parameter.
    """
    parts = _split(text)
    assert parts, "The settings have checked the scheme."
    scheme, authority, path, query = parts.groups()
    pairs = [pair.partition("=") for pair in query.split("&") if pair]
    if (
        "#" in text
        or (authority and "@" in path)
        or any("@" in n or ("@" in value and not _may_hold_at_sign(n)) for n, _, value in pairs)
    ):
        raise StoreMisconfigured(
            f"{store}: the URL has an unescaped special character, probably in the password; "
            "write / as %2F, ? as %3F, # as %23 and @ as %40"
        )
    if not all(equals for _, equals, _ in pairs):
        raise StoreMisconfigured(
            f"{store}: a parameter of the URL has no value; "
            "in a password given as a parameter, write & as %26"
        )
    login, at, host_list = authority.rpartition("@")
    hosts = [host.strip() for host in host_list.split(",")]
    for host in hosts:
        if not (found := _host_and_port(host)) or int(found[2] or 0) > 65535:
            raise StoreMisconfigured(
                f"{store}: the URL has a malformed host or port; "
                f"its form is {scheme}://user:password@host:port"
            )
    login = quote(login, safe=":%", errors="surrogateescape") + at
    return StoreUrl(store, scheme, login, hosts, path, dict(parse_qsl(query)))
