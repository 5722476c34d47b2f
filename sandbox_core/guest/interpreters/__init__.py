"""The programs that hold a context's state, each run by the machine's own Python or Node.js.

The guest agent's `interpreter` starts one, and says how the two talk. The host never imports them.
"""
