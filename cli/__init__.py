"""The command-line interface. Each command parses its arguments, calls a flow and prints the result."""
