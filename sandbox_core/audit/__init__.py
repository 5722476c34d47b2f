"""The audit log: who did what, and what each machine was allowed. It holds no output or secret.

`chain` is the format and `log` the files. In the daemon, the `auditor` writes for everyone, and
each machine has a `trail`. `redaction` decides what a record may hold.
"""
