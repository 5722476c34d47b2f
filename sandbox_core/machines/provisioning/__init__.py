"""Where new guests come from: the pool, templates and saved states."""
