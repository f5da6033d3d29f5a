"""A small training with Hugging Face's Trainer, which saves after steps 2 and 4."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

OPTIONS = {
    "plain": {"save_total_limit": 1},
    "sharded": {"save_only_model": True},
    "jit": {"enable_jit_checkpoint": True},
    "two-ranks": {},
    "two-ranks-keeping-one": {"save_total_limit": 1},
}


class ShardedModel(GPT2LMHeadModel):
    def save_pretrained(self, *arguments, **options):
        super().save_pretrained(*arguments, **options, max_shard_size=2000)


class Reports(TrainerCallback):
    def __init__(self, tell):
        self._tell = tell

    def on_train_begin(self, args, state, control, **others):
        self._tell(f"resumed {state.global_step}")

    def on_save(self, args, state, control, **others):
        self._tell(f"saved {state.global_step} by {args.process_index}")


class SaveOnSignal(TrainerCallback):
    """Does what SIGTERM does right after the last save, so that the Trainer overwrites that checkpoint."""

    def __init__(self, trainer, tell):
        self._trainer = trainer
        self._tell = tell

    def on_save(self, args, state, control, **others):
        if state.global_step == 4:
            callbacks = self._trainer.callback_handler.callbacks
            jit = next(each for each in callbacks if hasattr(each, "jit_manager"))
            jit.jit_manager.is_checkpoint_requested = True
            self._tell("overwrites 4")


def train(variant, folder, tell, *, resumes):
    torch.manual_seed(0)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(0, 50, (32, 8))]
    config = GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    model = (ShardedModel if variant == "sharded" else GPT2LMHeadModel)(config)
    usual = {"max_steps": 5, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.1}
    options = TrainingArguments(str(folder), use_cpu=True, **usual, **OPTIONS[variant])
    trainer = Trainer(model, options, train_dataset=rows, callbacks=[Reports(tell), NoLastSave()])
    if variant == "jit" and not resumes:
        trainer.add_callback(SaveOnSignal(trainer, tell))
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
    tell(f"weights {float(sum(each.sum() for each in model.parameters())):.6f}")


class NoLastSave(TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        control.should_save &= state.global_step < args.max_steps
