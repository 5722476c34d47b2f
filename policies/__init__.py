"""Pure decisions: policy and output sanitizing. Every module here is private."""
