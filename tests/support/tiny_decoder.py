"""A model that keeps documents apart, a run whose shapes change, and a plain loop over both."""

import torch
import torch.nn.functional as F

import tokenmill


def staged(cache, also=(), **options):
    """Six steps: the batch grows, and then the rows do. A transform leaves out some targets."""
    stages = [
        tokenmill.Stage(cache, seq_len=32, global_batch_size={0: 4, 2: 8}, steps=4),
        tokenmill.Stage(cache, seq_len=64, global_batch_size=4, steps=2, packing="best_fit"),
    ]
    return tokenmill.Loader(stages, transforms=[tokenmill.Goldfish(), *also], **options)


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = torch.nn.Embedding(260, 16), torch.nn.Linear(16, 260)

    def forward(self, input_ids, position_ids, labels, **others):
        """The mean loss of a batch in the `transformers` or `varlen` layout."""
        segments, hidden = (position_ids == 0).cumsum(1), self.embed(input_ids)
        visible = (segments[:, :, None] == segments[:, None, :]).tril()
        hidden = hidden + F.scaled_dot_product_attention(hidden, hidden, hidden, visible)
        return F.cross_entropy(self.head(hidden)[:, :-1].transpose(1, 2), labels[:, 1:])


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def weights(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def plain_loop(loader, parts=1):
    """The final weights, if a step's loss is the mean of the losses of its equal parts."""
    model = Decoder()
    optimizer = optimizer_of(model)
    for batch in loader:
        for part in range(parts):
            arrays = {k: torch.from_numpy(v).chunk(parts)[part] for k, v in batch.items()}
            (model(**arrays) / parts).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)
