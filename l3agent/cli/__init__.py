"""The `l3agent` command: a module per subcommand, each with `main(argv) -> int`."""
