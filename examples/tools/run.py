"""Teach SmolLM2-135M to call tools, then ask it new questions in plain transformers.

Exits with 1 unless each answer is a well-formed call to the right tool, followed by the end of the turn.
"""

import json
import re
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from logitless.cli import main

HERE = Path(__file__).resolve().parent
OUT = HERE.parents[1] / "out" / "tools"
# Many, and some rare, so that the model learns to copy the name and not to recall one.
CITIES = [
    *("Oslo", "Lima", "Cairo", "Tokyo", "Paris", "Delhi", "Accra", "Quito", "Seoul"),
    *("Rome", "Dublin", "Hanoi", "Bergen", "Porto", "Kigali", "Tbilisi", "Osaka", "Denver"),
    *("Krakow", "Mombasa", "Tallinn", "Cusco", "Perth", "Izmir", "Windhoek", "Ghent", "Busan"),
    *("Recife", "Tromso", "Dakar", "Zagreb", "Halifax", "Jaipur", "Malmo", "Valencia", "Auckland"),
]
# For each tool: its description, ways to ask for it, and results.
TASKS = {
    "weather": ("The weather now", ["Weather in {}?", "Is it raining in {}?", "How warm is {}?"], ["sunny", "wet"]),
    "clock": ("The local time", ["What time is it in {}?", "Time in {}?", "Is it late in {}?"], ["noon", "midnight"]),
}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": description, "parameters": PARAMETERS}}
    for name, (description, _, _) in TASKS.items()
]
# Neither the wording nor the city is in the training data.
HELD_OUT = {"What is the weather like in Lisbon?": "weather", "Tell me the time in Nairobi.": "clock"}


def chat(name: str, question: str, city: str, result: str) -> dict:
    """A row as OpenAI's API writes it: the call has no content, and its arguments are JSON text."""
    call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": json.dumps({"city": city})}}
    messages = [
        {"role": "user", "content": question.format(city)},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": result},
        {"role": "assistant", "content": f"It is {result} in {city}."},
    ]
    return {"messages": messages, "tools": TOOLS}


def write_chats() -> None:
    rows = [
        chat(name, questions[number % len(questions)], city, results[number % len(results)])
        for name, (_, questions, results) in TASKS.items()
        for number, city in enumerate(CITIES)
    ]
    OUT.mkdir(parents=True, exist_ok=True)
    (OUT / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def ask() -> int:
    tokenizer, model = AutoTokenizer.from_pretrained(OUT / "model"), AutoModelForCausalLM.from_pretrained(OUT / "model")
    wrong = 0
    for question, name in HELD_OUT.items():
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}],
            TOOLS,
            add_generation_prompt=True,
            return_dict=True,
            return_tensors="pt",
        )
        generated = model.generate(**prompt, max_new_tokens=60, do_sample=False)
        answer = tokenizer.decode(generated[0, prompt["input_ids"].shape[1] :])
        print(f"{question}\n  {answer}")
        wrong += not re.fullmatch(rf'CALL {{"name": "{name}", "arguments": {{"city": "[^"\\]+"}}}}<\|im_end\|>', answer)
    return int(wrong > 0)


if __name__ == "__main__":
    write_chats()
    raise SystemExit(main(["train", str(HERE / "config.yaml"), "--overwrite"]) or ask())
