"""A real Neutron cloud in namespaces, for tests, benchmarks and people. See docs/design/lab.md."""
