"""The run folder: its journal, result and checkpoints."""
