"""MCP: the tools, how their results are shown, and the server on stdio."""

# `firecell install` has an editor put its open folder in this.
PROJECT_VARIABLE = "FIRECELL_PROJECT"
