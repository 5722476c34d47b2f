"""`firecell machine`. `commands` gathers the subjects, each of which adds its own to `group`."""
