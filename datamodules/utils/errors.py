"""The one exception that stands for a mistake in what the user gave us."""

import pickle


class InputError(ValueError):
    """Bad input. The message names the file or option and the cause, and is shown as it is."""

    exit_status = 1


class UnreadableScene(InputError):
    """A stored scene could not be read."""

    scene = ""  # its name


def require(condition: object, message: str) -> None:
    """Raises an `InputError` with this message unless the condition holds."""
    if not condition:
        raise InputError(message)


def first_line(error: BaseException) -> str:
    """Cuts a library's exception down to fit inside one of our messages."""
    if isinstance(error, pickle.UnpicklingError):  # torch's own words advise unpickling the file
        return "it holds pickled objects"
    lines = str(getattr(error, "strerror", None) or error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__


def require_known_version(version: object, newest: int, source: object) -> None:
    """Refuses stored data whose format this release cannot know."""
    if not isinstance(version, int):
        raise InputError(f"{source}: not written by mvba (it has no format version)")
    require(
        version <= newest,
        f"{source}: format version {version} is newer than this release reads ({newest}); "
        "upgrade mvba",
    )
