"""The `myelin` subcommands."""
