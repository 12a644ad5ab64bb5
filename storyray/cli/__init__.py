"""The command line: it parses arguments and prints. Each command does its own slow imports."""
