"""The model's answers to the user's prompts, as it trains. No state of the run is touched."""

from torch import nn

from config.arguments import RunArguments
from data.prompts import Prompt
from model.sampling import Sampling, TokenSource
from trainer.loading import vocabulary_size
from trainer.ranks import Ranks
from trainer.speaking import Speaker
from trainer.writers import ModelWriter

OPTION, TEMPERATURE = "--train.sample_prompt", 0.6


class Samples:
    def __init__(
        self, args: RunArguments, writer: ModelWriter, chats: bool, thinking: bool
    ) -> None:
        self.prompts, self.writer, self.seed = args.train.sample_prompt or [], writer, args.seed
        self.speaker = Speaker(
            writer.tokenizer, writer.config, chats, args.data.special_tokens_in_text
        )
        self.speaker.thinking = thinking
        self.ids = [self.speaker.encode(Prompt.of(OPTION, text)) for text in self.prompts]
        room = min(self.speaker.room(ids, OPTION) for ids in self.ids)
        self.sampling = Sampling(min(args.train.sample_tokens, room), TEMPERATURE)

    def take(self, module: nn.Module, ranks: Ranks) -> list[dict[str, str]]:
        """Every rank generates the same, since ZeRO-3 and tensor parallelism need them all."""
        writer = self.writer
        source = TokenSource(
            module,
            writer.config.n_layers,
            ranks.device,
            writer.stop_ids,
            vocabulary_size(writer.tokenizer),
            agree=lambda tokens: ranks.gather(tokens)[0],
        )
        module.eval()
        seeds = range(self.seed, self.seed + len(self.ids))
        replies = self.speaker.answer(source, self.ids, seeds, self.sampling)
        module.train()
        return [{"prompt": p, "reply": r} for p, r in zip(self.prompts, replies, strict=True)]
