"""The errors that a user, rather than the program, has to act on."""


class UserError(Exception):
    """The input or settings are at fault. The message says what is wrong, where, and what to do."""
