"""Progress for people: a bar on a terminal, plain lines anywhere else and in the log."""

import logging
import sys
import time

from tqdm import tqdm

from config.logs import log
from trainer.history import Metrics


class Progress:
    def __init__(self, done: int, steps: int, visible: bool) -> None:
        self.first, self.steps, self.began = done, steps, time.monotonic()
        self.bar = tqdm(
            initial=done,
            total=steps,
            disable=not (visible and sys.stderr.isatty()),
            bar_format="{n}/{total} |{bar}| {desc}, {remaining} left",
            dynamic_ncols=True,
            leave=False,
        )

    def advance(self, line: Metrics) -> None:
        self.bar.set_description_str(_training(line), refresh=False)
        self.bar.update()

    def show(self, line: Metrics) -> None:
        step = f"step {line['step']}/{self.steps}"
        if "train_loss" in line:
            pace = (time.monotonic() - self.began) / (line["step"] - self.first)
            left = tqdm.format_interval(pace * (self.steps - line["step"]))
            level = logging.INFO if self.bar.disable else logging.DEBUG
            log.log(level, "%s: %s, %s left", step, _training(line), left)
        if "skipped_records" in line:
            places = line["skipped_records"]
            log.warning(
                "%s is skipped: its loss or gradient is not finite. It read %s%s",
                *(step, "; ".join(places[:8]), "; and more" if len(places) > 8 else ""),
            )
        if "sample_loss" in line:
            held_out = f"eval loss {line['eval_loss']:.4f}, " if "eval_loss" in line else ""
            if "eval_perplexity" in line:
                held_out += f"perplexity {line['eval_perplexity']:.4g}, "
                held_out += f"{line['eval_bits_per_byte']:.3f} bits a byte, "
            if "eval_accuracy" in line:
                held_out += (
                    f"accuracy {line['eval_accuracy']:.1%}, margin {line['eval_margin']:.3f}, "
                )
            log.info("%s: %straining sample %.4f", step, held_out, line["sample_loss"])
        for sample in line.get("samples", []):
            log.info("  %r -> %r", sample["prompt"], sample["reply"])

    def close(self) -> None:
        self.bar.close()


def _training(line: Metrics) -> str:
    speed = line["tokens_per_second"]
    share = f" ({line['mfu']:.0%} of peak)" if "mfu" in line else ""
    return f"loss {line['train_loss']:.4f}, lr {line['lr']:.2e}, {speed:,.0f} tokens/s{share}"
