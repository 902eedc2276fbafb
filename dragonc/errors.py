"""The errors that a user can cause."""


class DragonError(Exception):
    """A fault in a program, an argument or the machine's set-up."""


class ArgumentError(DragonError):
    """An op was called or compiled with arguments that do not fit its signature."""


class TargetError(DragonError):
    """A target is not installed, has no device, or cannot run this program."""


class UnknownOpError(DragonError, KeyError, AttributeError):
    """An op was looked up under a name that nothing defines."""

    def __str__(self) -> str:
        return Exception.__str__(self)
