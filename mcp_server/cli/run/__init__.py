"""`firecell run`: a coding agent itself in a machine, on a copy of a project.

`starting` makes the machine and starts the agent, `attaching` joins a person to it, and `ending`
brings its work out. A run belongs to no terminal: its `record` is on disk, and a `keeper` process
ends it if nobody is attached.
"""
