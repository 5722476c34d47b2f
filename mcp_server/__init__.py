"""What callers see: MCP tools and the command line. Every module here is private."""
