"""Expected values from transformers alone, with none of this project's code."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def labelled(tokenizer, messages):
    """A chat's ids, with labels on each reply up to and with its stop token."""

    def ids(part, **options):
        return tokenizer.apply_chat_template(part, return_dict=False, **options)

    whole = ids(messages)
    labels = [-100] * len(whole)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            start = len(ids(messages[:index], add_generation_prompt=True))
            end = whole.index(tokenizer.eos_token_id, start) + 1
            labels[start:end] = whole[start:end]
    return torch.tensor([whole]), torch.tensor([labels])


def summed_loss(model, tokenizer, records):
    total, count = 0, 0
    for record in records:
        ids, labels = labelled(tokenizer, record["messages"])
        logits = model(ids).logits[0, :-1]
        total = total + torch.nn.functional.cross_entropy(logits, labels[0, 1:], reduction="sum")
        count += int((labels != -100).sum())
    return total, count


def load(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def transformers_loss(folder, records):
    total, count = summed_loss(*load(folder), records)
    return float(total) / count, count


def random_model(model_type="llama", **changes):
    """With weights large enough, and norms uneven enough, for any mistake to show."""
    shape = {
        "vocab_size": 258,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.15,
        "bos_token_id": 256,
        "eos_token_id": 257,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape | changes))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def stepped(make, steps):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler, rates = make(optimizer), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def write_unpacked(source, folder):
    """The model with the values that its matrices have in bitsandbytes' NF4."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for name, weight in model.state_dict().items():
        if name.endswith("_proj.weight"):
            weight.copy_(dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4")))
    for part in (model, AutoTokenizer.from_pretrained(source)):
        part.save_pretrained(folder)
