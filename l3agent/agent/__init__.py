"""The service: it learns from the server what this host should have, and keeps it so."""
