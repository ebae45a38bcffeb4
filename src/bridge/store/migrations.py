"""Finding the numbered SQL files that a database has not run yet."""

from importlib.resources import files

from bridge.store.errors import StoreMisconfigured


def pending_migrations(applied: int, folder: str = ".") -> list[tuple[int, str]]:
    """The number and text of each migration after `applied`. Refuses a newer schema."""
    scripts = {
        int(file.name.partition("_")[0]): file
        for file in (files("bridge.db") / folder).iterdir()
        if file.name.endswith(".sql")
    }
    if applied > max(scripts):
        raise StoreMisconfigured(
            f"the database schema is at version {applied}, newer than this bridge knows "
            f"({max(scripts)}); upgrade the bridge"
        )
    return [(n, scripts[n].read_text(encoding="utf-8")) for n in sorted(scripts) if n > applied]
