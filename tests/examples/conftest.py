from tests.client.harness import (  # noqa: F401
    _own_folder_and_no_secret_in_the_log,
    enter,
    join,
    scripted,
    start,
    wired,
)
