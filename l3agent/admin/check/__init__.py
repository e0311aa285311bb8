"""`l3agent check`: whether a router or an address works, and the first thing on its path that does not."""
