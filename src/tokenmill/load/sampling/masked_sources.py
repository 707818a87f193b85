"""Sources with a loss mask, such as conversations. An answer is of no use without its prompt."""

import numpy as np

from tokenmill.arrays import starts_of
from tokenmill.cache.stored.format import MASK
from tokenmill.errors import TokenmillError, counted, warn
from tokenmill.load.packing.best_fit import BestFit
from tokenmill.load.packing.packer import Packer
from tokenmill.option_names import option

WHOLE_DOCUMENTS = BestFit()  # their packing, unless one is given

_TOKENS_AT_ONCE = 2**20


def refuse_cuts(packer: Packer, what: str, *, has_views: bool = True) -> None:
    """Refuse documents that are longer than a row. Only the user can say what becomes of them."""
    if cut := packer.cut_documents:
        view = f', keep the others with where("tokens <= {packer.seq_len}"),' if has_views else ""
        raise TokenmillError(
            f"Rows of {packer.seq_len:,} tokens would cut {counted(cut, 'document')} of {what}, "
            f"which has a loss mask, and so part answers from their prompts. Raise seq_len{view} "
            "or name a packing. Of a document that is longer than a row, "
            f"{option('packing', 'truncate')} drops the end, and {option('packing', 'best_fit')} "
            f"puts that in further rows. {option('packing', 'concat')} cuts wherever a row ends."
        )


def refuse_earlier_cuts(what: str) -> None:
    raise TokenmillError(
        f"An earlier stage cut documents of {what}, which has a loss mask, so this one would get "
        "their ends without their prompts. Keep them whole in that stage, with a view such as "
        f'where("tokens <= N"), or name a packing for this one: {option("packing", "truncate")} '
        f"passes over the documents that were begun, and {option('packing', 'best_fit')} or "
        "'concat' takes their ends."
    )


def warn_of_saved_cuts(what: str) -> None:
    warn(
        f"The state was saved with {option('packing', 'concat')}, so {what} goes on under it, "
        "although that parts answers from their prompts. A new stage or run packs them whole. To "
        f"keep it without this warning, pass {option('packing', 'concat')}."
    )


def require_targets(packer: Packer, what: str) -> None:
    """Refuse rows that have lost every scored token. It reads only until it finds one."""
    if not (packer.store.has(MASK) and packer.discarded_tokens):
        return
    first, count = 0, 16
    while first < packer.num_rows:
        pieces = packer.pieces(np.arange(first, min(first + count, packer.num_rows)))
        mask, places = np.empty(pieces.length.sum(), np.uint8), starts_of(pieces.length)
        packer.store.copy(pieces.offset, pieces.length, mask, places, MASK)
        if mask.any():
            return
        first, count = first + count, min(4 * count, 1 + _TOKENS_AT_ONCE // packer.seq_len)
    raise TokenmillError(
        f"No row of {what} has a token that its loss mask scores: the packing discards them all, "
        f"since the prompts alone fill {packer.seq_len:,} tokens. Raise seq_len."
    )
