"""How a VMM fails."""


class VmmError(Exception):
    """A VMM did not do what it was told.

    The message can quote the VMM or the guest's console, so it must be sanitized to be shown.
    """
