"""What other trainers call our options."""

THEIRS = {
    "--task": "trainer stage",
    "--model.source": "model model_name model_name_or_path base_model",
    "--model.revision": "model_revision",
    "--model.quantize nf4": "load_in_4bit bnb_4bit_quant_type quantization_config qlora",
    "--model.activation_checkpointing": "gradient_checkpointing",
    "--data.train": "train_dataset dataset dataset_name data_path train_file",
    "--data.eval": "eval_dataset validation_file",
    "--data.seq_len": "max_length max_seq_length sequence_len cutoff_len block_size",
    "--data.text_field": "dataset_text_field",
    "--data.prompt_format": "formatting_func",
    "--data.chat_template": "chat_template_path",
    "--train.batch_size, which counts a whole step": "gradient_accumulation_steps",
    "--train.batch_size for a whole step, or --train.micro_batch_size for one pass": (
        "per_device_train_batch_size per_device_eval_batch_size"
    ),
    "--train.epochs": "num_train_epochs num_epochs",
    "--train.precision": "bf16 fp16",
    "--train.compile": "torch_compile",
    "--train.log_every": "logging_steps",
    "--train.eval_every": "eval_steps eval_strategy",
    "--train.save_every": "save_steps save_strategy",
    "--train.keep_last": "save_total_limit",
    "--optim.lr": "learning_rate",
    "--optim.schedule": "lr_scheduler_type",
    "--optim.warmup_steps": "warmup_ratio",
    "--optim.betas": "adam_beta1 adam_beta2",
    "--optim.eps": "adam_epsilon",
    "--optim.grad_clip": "max_grad_norm",
    "--lora.rank": "r lora_r lora_rank use_peft",
    "--lora.alpha": "lora_alpha",
    "--lora.targets": "target_modules lora_target_modules",
    "--grpo.reward": "reward_funcs",
    "--grpo.group_size": "num_generations",
    "--grpo.max_new_tokens": "max_completion_length",
    "--grpo.updates": "num_iterations",
    "--parallel.tensor": "autotp_size",
}
NEEDLESS = {
    "repeat the command to resume": "resume_from_checkpoint",
    "the run folder's best is that checkpoint": "load_best_model_at_end",
    "nothing is ever padded": "packing padding_free",
    "only replies are ever scored": "assistant_only_loss completion_only_loss",
    "the reference is always measured once": "precompute_ref_log_probs",
    "there is no dropout, since the result would depend on the layout": "lora_dropout",
}
HINTS = {name: f"here it is {ours}" for ours, names in THEIRS.items() for name in names.split()}
HINTS |= {name: why for why, names in NEEDLESS.items() for name in names.split()}
