"""What any process can learn of this host without privileges, and what must hold before the agent starts."""
