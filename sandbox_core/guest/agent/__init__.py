"""The guest agent: the first process of every machine.

This package is copied into the guest, so it imports only the standard library and itself, by
relative imports. The host imports `codec` and `protocol` too, and trusts nothing that the agent
says: root in the guest can replace it.
"""
