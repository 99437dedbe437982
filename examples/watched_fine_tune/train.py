"""Fine-tunes distilgpt2 with Hugging Face's Trainer. Run `pytest-njt watch train.py`, and again with `--sgd`."""

import argparse
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the model hub, or a folder")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--sgd", action="store_true", help="fused SGD in bfloat16, which meets a bug on the CPU")
options = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16 if options.sgd else torch.float32)
text = " ".join(f"{a} times {b} is {a * b}." for a in range(2, 30) for b in range(2, 30))
tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"])
data = [{"input_ids": each, "labels": each} for each in tokens.split(64)[:-1]]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=options.steps,
        per_device_train_batch_size=4,
        optim="adamw_torch_fused",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, fused=True) if options.sgd else None
    trainer = Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None))
    trainer.train()
print("losses", [each["loss"] for each in trainer.state.log_history if "loss" in each])
