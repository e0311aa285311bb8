"""Neutron's data as frozen, typed values. Raw dicts are parsed here and travel no further."""
