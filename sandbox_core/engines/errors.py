"""How an engine fails."""


class EngineError(Exception):
    """An engine did not do what it was told.

    The message can quote the engine or the guest's console, so it must be sanitized to be shown.
    """
