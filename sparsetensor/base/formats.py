"""The version check that every stored state passes."""


def check_version(stored: object, version: int, what: str) -> None:
    """Raise a ValueError unless `stored` is a dict whose "version" is from 1 to `version`.

    `what` names the class that the state belongs to, for the message.
    """
    found = stored.get("version") if isinstance(stored, dict) else None
    if found is None:
        raise ValueError(f"this is not the stored state of a {what}")
    if found not in range(1, version + 1):
        raise ValueError(
            f"this {what} was stored in format {found!r}, and this release reads format {version}: upgrade "
            "sparsetensor"
        )
