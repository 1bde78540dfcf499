"""The jobs in other runners. None of these imports this project's engine."""
