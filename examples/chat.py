"""Train a tiny chat model on the assistant's turns alone, and ask it something.

    python examples/chat.py
    python examples/chat.py --data chats.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct

With no `--data`, it makes up conversations about animals.
"""

import argparse
import random
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, TrainingArguments, set_seed

import tokenmill
from tokenmill.integrations.transformers import Trainer

SOUNDS = {"cow": "moo", "duck": "quack", "dog": "woof", "sheep": "baa"}
# For the `bytes` tokenizer, which has no template of its own.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def made_up(count):
    draw = random.Random(0)
    for _ in range(count):
        messages = []
        for animal in draw.choices(list(SOUNDS), k=draw.randint(1, 2)):
            messages.append({"role": "user", "content": f"A {animal}?"})
            messages.append({"role": "assistant", "content": SOUNDS[animal]})
        yield {"messages": messages}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="records with a `messages` field")
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--seq-len", type=int, default=96)
    parser.add_argument("--out", type=Path, default=Path("runs/chat"))
    parser.add_argument("--ask", default="A duck?")
    args = parser.parse_args()

    cache = tokenmill.build(
        args.data or list(made_up(500)),
        args.out / "cache",
        tokenizer=args.tokenizer,
        messages_field="messages",
        chat_template=TEMPLATE if args.tokenizer == "bytes" else None,
    )
    # Under best_fit, a conversation that fits in a row is never cut.
    loader = tokenmill.Loader(
        cache, seq_len=args.seq_len, global_batch_size=8, packing="best_fit", steps=args.steps
    )

    set_seed(0)
    config = LlamaConfig(
        vocab_size=cache.vocab_size,
        bos_token_id=cache.bos_id,
        eos_token_id=cache.eos_id,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    training = TrainingArguments(
        args.out,
        per_device_train_batch_size=8,
        learning_rate=5e-3,
        logging_steps=0.1,
        save_strategy="no",
        use_cpu=True,
    )
    model = LlamaForCausalLM(config)
    Trainer(model, training, train_dataset=loader).train()

    # The cache keeps the tokenizer with the template that it was built with.
    tokenizer = AutoTokenizer.from_pretrained(args.out / "cache/tokenizer")
    question = [{"role": "user", "content": args.ask}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    ids = model.eval().generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)
    print(f"{args.ask} -> {tokenizer.decode(ids[0, len(prompt) :])}")


if __name__ == "__main__":
    main()
