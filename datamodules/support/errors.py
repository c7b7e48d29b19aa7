"""The one exception that stands for a mistake in what the user gave us."""


class InputError(ValueError):
    """Bad input. The message names the file or option and the cause, and is shown as it is."""


class UnreadableScene(InputError):
    """A loader's worker puts its own traceback before the message, which this takes off again."""

    def __init__(self, message: str) -> None:
        super().__init__(message.strip().rpartition("UnreadableScene: ")[2])


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def first_line(error: BaseException) -> str:
    """A library's exception, cut down to fit inside one of our messages."""
    if "Weights only" in str(error):  # torch's own words advise unpickling the file
        return "it holds pickled objects"
    lines = str(getattr(error, "strerror", None) or error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__


def require_known_version(found: object, newest: int, source: object) -> None:
    """Refuse stored data whose format this release cannot know."""
    if not isinstance(found, int):
        raise InputError(f"{source}: not written by mvba (it has no format version)")
    require(
        found <= newest,
        f"{source}: format version {found} is newer than this release reads ({newest}); "
        "upgrade mvba",
    )
