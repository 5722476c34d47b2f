"""E2B's API, for its unchanged SDKs. A sandbox is a machine, and its id is the machine's name.

The control plane, in this package, takes a tenant's token as its API key. What E2B serves inside a
sandbox is in `envd`, and takes that sandbox's access token. Both only translate: their calls go
through a `TenantHost`, as those of MCP and REST do.
"""
