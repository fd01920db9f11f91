"""Where a run's model comes from: nothing, a source, or the run's own checkpoint."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from config.arguments import RunArguments
from config.errors import UserError
from config.files import RUN_FILE
from data.corpus import Corpus
from model.formats.adapter import AdapterSource
from model.formats.source import ModelSource
from model.weights import Weights, extended, random_weights
from trainer.checkpoint import Checkpoint
from trainer.loading import NewTokens, open_folder, open_source, open_tokenizer


@dataclass(frozen=True)
class Origin:
    """A resumed run needs only its checkpoint, so it outlives the source that it started from."""

    args: RunArguments
    start: Checkpoint | None
    source: ModelSource | None

    @classmethod
    def find(cls, args: RunArguments, start: Checkpoint | None) -> "Origin":
        if start:
            return cls(args, start, open_folder(str(start.path), args.model))
        return cls(args, start, open_source(args.model) if args.model.source else None)

    @property
    def context(self) -> int | None:
        """The positions that a pretrained model knows."""
        return self.source.config.usable_context if self.source and self.args.model.source else None

    def tokenizer(self, corpus: Corpus, chats: bool) -> tuple[PreTrainedTokenizerFast, NewTokens]:
        data = (
            replace(self.args.data, tokenizer=None)
            if self._same("data.tokenizer")
            else self.args.data
        )
        tokenizer, new = open_tokenizer(data, self.source, corpus, chats)
        return tokenizer, NewTokens(new.added) if self.start else new

    def fingerprint(self) -> str | None:
        if not (self.source and self.args.model.source):
            return None
        # A hub model, or another run's best, may move on or be pruned while this run is under way.
        path = Path(self.args.model.source)
        fixed = path.exists() and not path.is_symlink() and not (path / RUN_FILE).exists()
        if self.start and self._same("model.source"):
            with suppress(UserError):  # What is gone is not needed.
                if fixed:
                    return open_source(self.args.model).tensors().fingerprint()
            return self.start.run.source_fingerprint
        source = open_source(self.args.model) if self.start else self.source
        return source.tensors().fingerprint()

    def weights(self, added: range) -> Weights:
        if (start := self.start) and not start.resumable:
            raise UserError(
                f"{start.path} holds the model only (--train.save model), so it cannot be resumed. "
                f"Start a new run from it with --model.source {start.path} and another --output_dir"
            )
        if not self.source:
            return random_weights(self.args.seed)
        if isinstance(self.source, AdapterSource) and self.args.lora.rank:
            return extended(self.source.to_continue(self.args.lora), self.args.seed, added)
        return extended(self.source.tensors(), self.args.seed, added)

    def _same(self, key: str) -> bool:
        start = self.start
        return bool(start and start.run.settings[key] == self.args.settings()[key])
