"""The state that components want, as values.

The privileged process decodes these types with their constraints, so they are also its input check.
"""
