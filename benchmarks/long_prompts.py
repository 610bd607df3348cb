"""How much longer 128 short inputs take under a prompt of 100 tokens than under one of 5."""

import argparse
import time

from morl_lib import HFModel
from morl_lib.models.protocol import Request
from morl_lib.profiles.corpora import PAIRS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--repeats", type=int, default=3)
args = parser.parse_args()

model = HFModel(args.model, chat=False, max_new_tokens=8)
inputs = sorted(PAIRS["style-sample"]()["modern"], key=len)[:128]
model.load()
seconds = {5: [], 100: []}
for _ in range(args.repeats):
    for tokens, times in seconds.items():
        prompt = " the dog ran home and" * (tokens // 5)
        assert len(model.bare_tokens([prompt])[0]) == tokens
        start = time.perf_counter()
        model.answer([Request(f'{prompt} "{t}" "', t, seed) for seed, t in enumerate(inputs)], None)
        times.append(time.perf_counter() - start)
short, long = map(min, seconds.values())
print(
    f"5 tokens: {short:.2f} s. 100 tokens: {long:.2f} s, which is {long / short:.2f} times as long."
)
