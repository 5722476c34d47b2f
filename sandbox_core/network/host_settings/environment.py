from sandbox_core.home import Home


def record_environment(home: Home) -> None:
    """Blocks."""
