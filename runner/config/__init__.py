"""From a composed config to checked, built objects, and back to a saved config."""
