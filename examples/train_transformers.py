"""The Trainer under `ckpt run`. However often it is evicted, it ends with the same model.

usage: ckpt run train --dir DIR -- python3 $PWD/train_transformers.py
       ckpt run train --dir DIR -- torchrun --nproc-per-node 2 $PWD/train_transformers.py
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from ckptserver.integrations.transformers import Checkpointer


def texts(count):
    return [{"input_ids": text, "labels": text} for text in torch.randint(32, (count, 8))]


set_seed(0)
size = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**size, bos_token_id=0, eos_token_id=0))
args = TrainingArguments(
    output_dir="out",
    use_cpu=True,
    num_train_epochs=5,
    learning_rate=0.01,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=2,
    load_best_model_at_end=True,
    disable_tqdm=True,
)

trainer = Trainer(
    model,
    args,
    train_dataset=texts(128),
    eval_dataset=texts(16),
    callbacks=[saver := Checkpointer()],
)
trainer.train(resume_from_checkpoint=saver.resume_from)
trainer.save_model("model")
