"""Routes on the host for the addresses that it serves, which the operator's FRR or BIRD announces by BGP."""
