"""Fields that say whether or what to train. Each is honoured or refused, never ignored."""

import json
from typing import Any

from config.errors import UserError
from data.records.fields import Row, as_truth
from data.records.sources import EVAL_SPLITS, SPLITS

WEIGHTS = ("weight", "loss_weight", "loss_scale", "sample_weight")
SWITCHES = ("loss", "train", "training", "trainable", "is_train", "step_loss_mask")
MASKS = (
    *("mask", "masked", "loss_mask", "completion_mask", "assistant_masks"),
    *("train_detail", "training_detail", "train_on_input", "train_on_inputs"),
)
VERDICTS = ("desirable", "thumbs_up", "correct", "is_correct", "chosen", "accepted")
LABELS = ("label", "kto_tag", *VERDICTS)


def is_scored(message: Row, name: str) -> bool:
    """What a message's switches say. Only a reply can be scored."""
    scored = True
    for key in filter(message.find, (*WEIGHTS, *SWITCHES, "masked")):
        if (truth := as_truth(value := message.take(key))) is None:
            raise _refusal(f"{name} has a {key} of {value!r}; it must be 0 or 1", key)
        truth ^= key == "masked"
        if truth and not message.is_reply and key not in WEIGHTS:
            raise _refusal(f"{name} is no reply, so cannot be trained as its {key} asks", key)
        scored &= truth
    return scored


def refuse_ignored_controls(record: Row, has_reply: bool, for_training: bool) -> None:
    for row, name, value in record.untaken():
        if row is record and has_reply and name in LABELS and as_truth(value) is False:
            raise UserError(
                f"{name} is {_shown(value)}, so this reply is marked as bad and would be trained "
                "as a good one. Use --task kto, or remove such records; "
                f"if the field means something else, add --data.ignore_fields {name}"
            )
        is_eval = name == "split" and SPLITS.get(str(value).lower()) in EVAL_SPLITS
        if row is record and for_training and is_eval:
            raise _refusal(f"split is {value}, so this record is not meant for training", name)
        if _controls(row, name, value):
            raise _refusal(
                f"{row.prefix}{name} is {_shown(value)}, which seems to say what to train, but is "
                'not understood. To leave a reply unscored, give it "weight": 0',
                name,
            )


def _controls(row: Row, name: str, value: Any) -> bool:
    if name in MASKS or (name == "labels" and "input_ids" in row):
        return True
    if name in WEIGHTS:
        return as_truth(value) is not True
    if name in SWITCHES:
        return as_truth(value) is False
    return row.is_reply and as_truth(value) is False


def _shown(value: Any) -> str:
    return json.dumps(value, default=str)[:40]


def _refusal(fault: str, name: str) -> UserError:
    return UserError(f"{fault}. --data.ignore_fields {name} passes over that field")
