"""Other things that users wait for, from the command line, each beside PyTorch doing the same job in a new process.

    python benchmarks/jobs.py

The model is distilgpt2. Times are of the whole process, the second time that it runs.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "distilbert/distilgpt2"
FLAX_CLM = [sys.executable, "-c", "import sys; from flax_clm.cli import main; sys.exit(main())"]
BLOCKS, BLOCK_SIZE, PASSAGES, CHATS = 32, 256, 120, 96


def write_data(folder: Path) -> None:
    from pydoc_data.topics import topics

    rng, words = random.Random(0), " ".join(topics.values()).split()

    def passage(length: float) -> str:
        start = rng.randrange(len(words) - 1000)
        return " ".join(words[start : start + min(int(length) + 2, 70)])

    (folder / "text.txt").write_text(" ".join(words))
    rows = {
        "passages.jsonl": [{"text": passage(rng.gauss(55, 10))} for _ in range(PASSAGES)],
        "chats.jsonl": [
            {key: passage(rng.lognormvariate(2.7, 0.8)) for key in ("prompt", "completion")} for _ in range(CHATS)
        ],
    }
    for name, some in rows.items():
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in some))


def pytorch_job(job: str, folder: Path) -> None:
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if job == "tasks":
        import lm_eval.tasks

        task = {"task": "own", "dataset_path": "json", "dataset_kwargs": {"data_files": str(folder / "passages.jsonl")}}
        task |= {"test_split": "train", "output_type": "loglikelihood"}
        task |= {
            "doc_to_text": lambda row: row["text"].rpartition(" ")[0],
            "doc_to_target": lambda row: " " + row["text"].split()[-1],
        }
        options = {"task_manager": lm_eval.tasks.TaskManager(include_defaults=False), "bootstrap_iters": 0}
        lm_eval.simple_evaluate("hf", {"pretrained": MODEL}, [task], batch_size=8, device=device, **options)
        return
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(MODEL).to(device),
        transformers.AutoTokenizer.from_pretrained(MODEL),
    )
    if job == "evaluate":
        ids = torch.tensor(
            tokenizer((folder / "text.txt").read_text())["input_ids"][: BLOCKS * BLOCK_SIZE], device=device
        )
        with torch.no_grad():
            sum(model(batch, labels=batch).loss.item() for batch in ids.view(-1, 8, BLOCK_SIZE))
    elif job == "generate":
        model.generate(**tokenizer("To be", return_tensors="pt").to(device), do_sample=False, max_new_tokens=64)
    else:
        from trainers import pytorch_step

        tokenizer.pad_token = tokenizer.eos_token
        rows = [row["prompt"] + row["completion"] for row in map(json.loads, (folder / "chats.jsonl").open())]
        step, _ = pytorch_step(lambda ids: model.train()(ids, labels=ids).loss, model.parameters(), lr=5e-5)
        for start in range(0, len(rows), 16):
            step(tokenizer(rows[start : start + 16], padding=True, return_tensors="pt")["input_ids"].to(device))
        model.save_pretrained(folder / "saved")


def seconds(command: list) -> float:
    for _ in range(2):
        start = time.perf_counter()
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if done.returncode not in (0, 2):  # 2 is for a bad flag
            sys.exit(done.stderr)
    return time.perf_counter() - start


def main() -> None:
    if sys.argv[1:]:
        pytorch_job(sys.argv[1], Path(sys.argv[2]))
        return
    with tempfile.TemporaryDirectory() as name:
        write_data(folder := Path(name))
        run = ["train", "--model_name_or_path", MODEL, "--output_dir", folder / "out", "--overwrite_output_dir"]
        run += ["--block_size", BLOCK_SIZE]
        jobs = {
            "help": ["train", "--help"],
            "bad flag": ["train", "--lerning_rate", 1],
            "preview": ["preview", "--model_name_or_path", MODEL, "--train_file", folder / "text.txt"],
            "evaluate": [*run, "--do_eval", "--validation_file", folder / "text.txt", "--max_eval_samples", BLOCKS],
            "tasks": [*run, "--eval_tasks", f"lambada={folder / 'passages.jsonl'}"],
            "generate": ["generate", MODEL, "--prompt", "To be"],
            "chats": [*run, "--do_train", "--train_file", folder / "chats.jsonl", "--num_train_epochs", 1],
        }
        jobs["chats"] += ["--per_device_train_batch_size", 4, "--save_strategy", "no"]
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder / "compiled")
        print("| Job | flax_clm, s | PyTorch, s | flax_clm's speed |\n|---|---|---|---|")
        for job, argv in jobs.items():
            ours, has_peer = seconds([*FLAX_CLM, *argv]), job in ("evaluate", "tasks", "generate", "chats")
            theirs = seconds([sys.executable, __file__, job, folder]) if has_peer else None
            print(
                f"| {job} | {ours:.2f} | " + (f"{theirs:.2f} | {theirs / ours:.2f}x |" if theirs else "| |"), flush=True
            )


if __name__ == "__main__":
    main()
