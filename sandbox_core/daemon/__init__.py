"""The one process that owns a home: its start-up, the dispatcher, the handlers and its upkeep."""
