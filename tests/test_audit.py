import pandas as pd
import pytest
import torch

from morl_lib import HFModel
from morl_lib.engine.pretrained import load_tokenizer
from morl_lib.rewards.guards import faults
from morl_lib.rewards.language import surprise


def test_each_fault_is_found_and_no_other():
    cases = [
        ("Go home.", "Get thee home.", ""),
        ("Go home.", "Get thee home.", ""),  # twice for one input is no fault
        ("Sit down.", "", "blank"),
        ("Stand up.", " ... ", "blank"),
        ("I can't stay.", "i cant stay", "copy"),
        ("Well?", "Thou thou thou art.", "repeats"),
        ("Why?", "I love thee and I love thee.", "repeats"),
        ("No, no, no!", "Nay, nay, nay!", ""),  # the input repeats itself too
        ("Yes.", "O Lord!", "same"),
        ("Never.", "O, Lord.", "same"),
    ]
    table = pd.DataFrame(cases, columns=["input", "output", "fault"])
    found = faults(table).apply(lambda row: " ".join(row.index[row]), axis=1)
    assert found.tolist() == table["fault"].tolist()


def test_surprise_is_the_models_own_loss_whatever_the_batch(tiny):
    reader, texts = HFModel(tiny("causal"), precision="float32"), ["you and the dog", "", "Hi"]
    model, tokenizer = reader.load(), load_tokenizer(reader.name)
    table = surprise(reader, pd.Series(texts))
    assert table.loc[1].tolist() == [0, 0]
    for row in (0, 2):
        ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer(texts[row]).input_ids]])
        loss = model(ids.to(model.device), labels=ids.to(model.device)).loss.item()
        assert table["nats"][row] / table["tokens"][row] == pytest.approx(loss, rel=1e-4)
