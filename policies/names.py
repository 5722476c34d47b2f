"""Names of machines, tenants and networks."""

import re

LOCAL_TENANT = "local"
MAX_NAME_CHARS = 48
NAME_PATTERN = "[a-z0-9]([a-z0-9-]*[a-z0-9])?"
NAME_RULE = f"1 to {MAX_NAME_CHARS} lower-case letters, digits and inner hyphens"


def is_name(text: str) -> bool:
    """A name is also a host name, and so is safe in any path, header or message."""
    return len(text) <= MAX_NAME_CHARS and bool(re.fullmatch(NAME_PATTERN, text))
