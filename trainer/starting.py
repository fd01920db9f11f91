"""Where a run's model comes from: nothing, a source, or the run's own checkpoint."""

from dataclasses import dataclass, replace

from transformers import PreTrainedTokenizerFast

from config.arguments import RunArguments
from config.errors import UserError
from data.corpus import Corpus
from model.formats.source import ModelSource
from model.weights import Weights, random_weights, with_new_rows
from trainer.loading import open_source, open_tokenizer
from trainer.run_folder import RunFolder


@dataclass(frozen=True)
class Origin:
    """A resumed run needs only its checkpoint, so it outlives the source that it started from."""

    args: RunArguments
    folder: RunFolder
    source: ModelSource | None

    @classmethod
    def find(cls, args: RunArguments, folder: RunFolder) -> "Origin":
        if folder.start:
            return cls(args, folder, ModelSource(str(folder.start.path), args.model))
        return cls(args, folder, open_source(args.model) if args.model.source else None)

    @property
    def context(self) -> int | None:
        """The positions that a pretrained model knows."""
        return self.source.config.context if self.source and self.args.model.source else None

    def tokenizer(self, corpus: Corpus, chats: bool) -> PreTrainedTokenizerFast:
        data = (
            replace(self.args.data, tokenizer=None)
            if self._same("data.tokenizer")
            else self.args.data
        )
        return open_tokenizer(data, self.source, corpus, chats)

    def fingerprint(self) -> str | None:
        if not (self.source and self.args.model.source):
            return None
        if self.folder.start and self._same("model.source"):
            return self.folder.start.run.source_fingerprint
        source = open_source(self.args.model) if self.folder.start else self.source
        return source.tensors().fingerprint()

    def weights(self) -> Weights:
        if (start := self.folder.start) and not start.resumable:
            raise UserError(
                f"{start.path} holds the model only (--train.save model), so it cannot be resumed. "
                f"Start a new run from it with --model.source {start.path} and another --output_dir"
            )
        seed = self.args.seed
        return with_new_rows(self.source.tensors(), seed) if self.source else random_weights(seed)

    def _same(self, key: str) -> bool:
        start = self.folder.start
        return bool(start and start.run.settings[key] == self.args.settings()[key])
