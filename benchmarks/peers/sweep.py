"""One epoch of the MLP as a Hydra app, for -m. It takes +peer, +data, +tuned, +lr and +lock."""

import importlib

import hydra
from omegaconf import DictConfig


@hydra.main(config_path=None, version_base="1.3")
def trial(config: DictConfig) -> None:
    # Imported here, so that a launcher's parent process does not pay for them.
    from filelock import FileLock
    from mlflow import MlflowClient

    from benchmarks.peers.work import run

    peer = importlib.import_module(f"benchmarks.peers.{config.peer}")
    with FileLock(config.lock):  # Two trials that create the store together break it.
        MlflowClient()
    run(peer, "mlp", config.data, config.tuned, epochs=1, lr=config.lr)


if __name__ == "__main__":
    trial()
