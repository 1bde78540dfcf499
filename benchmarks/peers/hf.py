"""Hugging Face's Trainer, less its default clipping and decay, which the others do not do."""

from typing import Any

import mlflow
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, TrainingArguments

from benchmarks.peers.points import Points
from benchmarks.peers.work import Work, means, named
from benchmarks.terms import KEEP_BEST, POINT_EVERY


class Module(nn.Module):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work, self.model = work, work.model

    def forward(self, inputs: Tensor, label: Tensor) -> dict[str, Tensor]:
        batch = {"inputs": inputs, "label": label}
        if self.training:
            return {"loss": self.work.loss(batch)}
        sums = self.work.sums(batch)
        return {"loss": sums[0] / sums[2], "sums": sums[None]}

    def state_dict(self) -> dict[str, Tensor]:
        """safetensors refuses channels-last weights."""
        return {name: weights.contiguous() for name, weights in super().state_dict().items()}


class TunedTrainer(Trainer):
    def get_train_dataloader(self) -> Any:
        return self.model.work.loader("train")

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        work = self.model.work
        return work.loader("test" if eval_dataset is work.splits.get("test", False) else "val")


class Batched(TrainerCallback):
    def __init__(self, points: Points) -> None:
        self.points = points

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        self.points.add(logs, state.global_step)

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self.points.send()


def run(work: Work) -> tuple[int, dict[str, float]]:
    points = Points(work.params)  # The Trainer's own MLflow callback joins this run.
    arguments = TrainingArguments(
        "checkpoints",
        use_cpu=True,
        num_train_epochs=work.epochs,
        per_device_train_batch_size=work.batch_size,
        per_device_eval_batch_size=work.batch_size,
        learning_rate=work.lr,  # Its default optimizer, a fused AdamW with no decay, is Adam.
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=POINT_EVERY,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=KEEP_BEST,
        load_best_model_at_end=True,
        label_names=["label"],
        report_to="none" if work.tuned else "mlflow",
        disable_tqdm=work.tuned,
        logging_nan_inf_filter=not work.tuned,
    )
    trainer = (TunedTrainer if work.tuned else Trainer)(
        Module(work),
        arguments,
        data_collator=work.loader("val").collate_fn if not work.tuned else None,
        train_dataset=work.splits.get("train"),
        eval_dataset=work.splits["val"],
        # Its own "loss" is a mean of the batches' means, so the exact one gets another name.
        compute_metrics=lambda scored: named("exact", means(scored.predictions.sum(0))),
        callbacks=[Batched(points)] if work.tuned else None,
    )
    if work.epochs:
        trainer.train()
    split = work.final_split
    scores = trainer.evaluate(work.splits[split], metric_key_prefix=split)
    mlflow.flush_async_logging()
    points.close(checkpoints=bool(work.epochs))
    exact = {name: scores[f"{split}_exact/{name}"] for name in ("loss", "accuracy")}
    return trainer.state.global_step, named(split, exact)
