"""MCP: the tools, how their results are shown, and the server on stdio."""
