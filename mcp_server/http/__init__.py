"""`firecell serve`: MCP, REST and the console, for callers who do not trust each other.

A request passes through `connections` (slow and idle clients), `gate` (Host, Origin, errors and
the log) and `admission` (token and rate) to an endpoint of `app`. Its calls then go through a
`TenantHost` to the daemon, which alone decides what that caller can see.
"""
