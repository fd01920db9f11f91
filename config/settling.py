"""From parsed arguments to those of a training run, before any data or model is read."""

from config.arguments import RunArguments
from config.checks import check_training
from config.deepspeed_file import DeepSpeedFile
from config.defaults import fill_from_command


def settle(args: RunArguments, ranks: int) -> DeepSpeedFile | None:
    """Complete and check `args`. Returns the DeepSpeed file, if the run has one."""
    fill_from_command(args, ranks)
    deepspeed = DeepSpeedFile(args.deepspeed_config) if args.deepspeed_config else None
    if deepspeed:
        deepspeed.adopt_into(args, ranks)
    check_training(args)
    return deepspeed
