"""Run `command=check` and `command=parity` on sound models. Any failure is a false alarm.

    python benchmarks/false_alarms.py DATA [NAME ...] [--full] [--command check|parity]

DATA holds multi30k/, sst2/, ud-english-ewt/, tinyshakespeare/input.txt and penguins/penguins.csv.
Fashion-MNIST is read from its usual place, and pretrained models download by name. Batches are
small and torch has one thread. --full adds torch.compile, and gives the pretrained models the
default numbers of rounds and updates in place of fewer.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
COMMANDS = ("check", "parity")
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def with_lora():
    import peft
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    adapters = peft.LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["q_lin", "v_lin"])
    return peft.get_peft_model(model, adapters)


def resnet():
    import transformers

    return transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")


class Contrastive:
    """Matches the upper half of each image to its lower half, among the batch's."""

    whole_batch = True

    def __call__(self, model, batch):
        import torch
        from torch.nn import functional

        import runner

        images = next(iter(batch.values())) if isinstance(batch, dict) else batch[0]
        upper = torch.arange(images.shape[-2])[:, None] < images.shape[-2] // 2
        first, second = (
            runner.gather(functional.normalize(model(images * half))) for half in (upper, ~upper)
        )
        matches = torch.arange(len(first))
        total = functional.cross_entropy(first @ second.T / 0.1, matches, reduction="sum")
        return {"loss": runner.Mean(total, len(first))}


def write_pictures(folder):
    """A folder of images: crops of scikit-learn's two sample photographs, one class each."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    for label, photograph in enumerate(load_sample_images().images):
        (folder / f"class{label}").mkdir(parents=True)
        for n in range(20):
            crop = photograph[10 * n : 10 * n + 224, 20 * n : 20 * n + 224]
            Image.fromarray(crop).save(folder / f"class{label}/{n}.png")


def cases(data, full):
    """Each one's batch size and overrides."""
    sst2, penguins = f"dataset.path={data / 'sst2'}", data / "penguins/penguins.csv"
    images = ["experiment=images", "dataset.path=pictures"]
    brief = [] if full else ["parity.rounds=1", "parity.updates=2", "check.updates=2"]
    distilbert = ["experiment=sst2", sst2, "batching.buckets=false", *brief]
    return {
        "digits": (64, []),
        "regression": (64, ["experiment=regression"]),
        "table": (
            64,
            ["experiment=table", f"dataset.path={penguins}", "dataset.target=species"],
        ),
        "fashion_mlp": (32, ["experiment=fashion_mlp"]),
        "fashion_cnn": (16, ["experiment=fashion_cnn"]),
        "images": (4, images),
        "contrastive": (8, ["experiment=fashion_cnn", "task=contrastive", "~task.label_smoothing"]),
        "text_classification": (
            8,
            [
                "experiment=text_classification",
                sst2,
                "dataset.text=sentence",
                "dataset.test_name=null",
            ],
        ),
        "ud_tagger": (4, ["experiment=ud_tagger", f"dataset.path={data}/ud-english-ewt"]),
        "shakespeare": (
            2,
            ["experiment=shakespeare", f"dataset.path={data}/tinyshakespeare/input.txt"],
        ),
        "multi30k": (
            4,
            ["experiment=multi30k", f"dataset.path={data}/multi30k", "batching.max_tokens=64"],
        ),
        "distilbert": (2, distilbert),
        "distilbert_lora": (2, [*distilbert, "model=with_lora"]),
        "resnet50": (2, ["dataset=images", *images[1:], "dataset.size=64", "model=resnet", *brief]),
    }


def write_project(folder):
    write_pictures(folder / "pictures")
    targets = {"model/with_lora": "with_lora", "model/resnet": "resnet"}
    for name, target in (targets | {"task/contrastive": "Contrastive"}).items():
        path = folder / f"conf/{name}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"_target_: false_alarms.{target}\n")


def outcome(folder, command, overrides):
    """Whether the command passed, and a line on its report."""
    output, began = folder / "report.json", time.monotonic()
    done = subprocess.run(
        [sys.executable, "-m", "runner", f"command={command}", f"output={output}", *overrides],
        cwd=folder,
        env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(HERE)},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        return False, f"FAILED\n{done.stderr[-3000:]}"
    findings = json.loads(output.read_bytes())["findings"]
    parts = []
    for check in dict.fromkeys(finding["check"] for finding in findings):
        own = [f for f in findings if f["check"] == check and f["status"] != "skipped"]
        errors = [float(f["error"]) for f in own if f["what"] in ("output", "output of")]
        size = f" {max(errors):.0e}" if errors else ""
        excused = sum(finding["status"] == "rounding" for finding in own)
        parts += [f"{check}{size} ({excused} of {len(own)} by rounding)"] if own else []
    return True, f"ok in {time.monotonic() - began:.0f} s: {', '.join(parts)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--command", choices=COMMANDS)
    arguments = parser.parse_args()
    known, passed = cases(arguments.data.resolve(), arguments.full), []
    pairs = [] if arguments.full else ["parity.pairs=[onednn,channels_last,bf16,gpu]"]
    with tempfile.TemporaryDirectory() as home:
        write_project(Path(home))
        for name in arguments.names or known:
            size, overrides = known[name]
            for command in [arguments.command] if arguments.command else COMMANDS:
                given = [*overrides, f"batching.batch_size={size}", *pairs]
                ok, line = outcome(Path(home), command, given)
                print(f"{name} {command}: {line}", flush=True)
                passed.append(ok)
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
