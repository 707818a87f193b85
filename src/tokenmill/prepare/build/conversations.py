"""From conversations, or prompts and completions, to documents with a loss mask."""

from collections.abc import Callable

from tokenmill.cache.documents import LOSS_MASK, Documents
from tokenmill.prepare.build.config import DocumentConfig
from tokenmill.prepare.sources.records import BadRecord
from tokenmill.tokenization.chat.loading import with_chat_template
from tokenmill.tokenization.chat.masks import MaskingEncoder
from tokenmill.tokenization.chat.renderer import ConversationRenderer, RenderedText, completion_text
from tokenmill.tokenization.chat.template import UnusableConversation
from tokenmill.tokenization.encoder import Encoder
from tokenmill.tokenization.loading import load_tokenizer
from tokenmill.tokenization.tokenizer import Tokenizer


def chat_tokenizer(config: DocumentConfig) -> Tokenizer:
    """The tokenizer with its template, which alone puts special tokens around a conversation."""
    loaded = load_tokenizer(
        config.tokenizer, eos=config.eos, add_bos=False, add_eos=False, spells_special=True
    )
    loaded = with_chat_template(loaded, config.tokenizer, config.reading.chat_template, config.eos)
    ConversationRenderer(loaded, loss_on=config.reading.loss_on, allow_special=True).check()
    return loaded


class ConversationConverter:
    """Turns conversations, or prompts and completions, into documents. It serves one thread."""

    def __init__(
        self, config: DocumentConfig, tokenizer: Tokenizer, *, reference: bool, parallel: bool
    ) -> None:
        allow_special, templated = bool(config.allow_special), config.reading.templated
        self._render: Callable[[str], RenderedText] = completion_text
        if templated:
            self._render = ConversationRenderer(
                tokenizer, loss_on=config.reading.loss_on, allow_special=allow_special
            ).render

        def encoder(special: bool) -> Encoder:
            return Encoder(tokenizer, allow_special=special, reference=reference, parallel=parallel)

        self._encoder = MaskingEncoder(tokenizer, encoder, allow_special=allow_special or templated)
        self._scores_all = config.reading.loss_on == "all"

    @property
    def engine(self) -> str:
        return self._encoder.engine

    def render(self, value: str) -> RenderedText | BadRecord:
        try:
            return self._render(value)
        except UnusableConversation as error:
            return BadRecord(str(error))
        except RecursionError:
            return BadRecord("it nests too deeply")

    def encode(self, texts: list[RenderedText]) -> Documents:
        tokens, lengths, mask = self._encoder.encode(texts)
        return Documents(tokens, lengths, {} if self._scores_all else {LOSS_MASK: mask})
