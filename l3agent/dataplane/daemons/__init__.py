"""What any daemon needs: finding, starting and signalling it, also through the keeper.

The daemons outlive the agent. All that is known about them is read from their files and from /proc, so
starting, adopting and respawning are one path.
"""
