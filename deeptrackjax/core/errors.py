"""The exception for errors that a user can fix."""


class InputError(ValueError):
    """A file, box or setting is invalid. The message is one line that names the cause."""
