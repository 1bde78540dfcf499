"""Training and evaluation on built objects. Nothing here knows Hydra or MLflow."""
