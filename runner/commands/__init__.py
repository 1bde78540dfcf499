"""One module a command. Each has `run(config)`."""
