"""A tiny random model that calls tools. Each whole call is one token, and many tokens end a turn."""

import json
from pathlib import Path

from transformers import AutoTokenizer

from tests import tiny

TEMPLATE = """\
{%- for each in tools or [] %}{{ each.function.name }}: {{ each.function.description }}<turn>{% endfor -%}
{%- for m in messages -%}
{{ m.role[0] }}:{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<turn>
{%- endfor -%}
{%- if add_generation_prompt %}a:{% endif -%}"""

TOOLS = '''
import asyncio, os, random, time

def double(n: int) -> int:
    """Doubles a number.

    Args:
        n: The number.
    """
    time.sleep(random.random() * float(os.environ.get("TOOL_DELAY", 0)))
    return 2 * n

async def negate(n: int) -> int:
    """Negates a number.

    Args:
        n: The number.
    """
    await asyncio.sleep(random.random() * float(os.environ.get("TOOL_DELAY", 0)))
    return -n
'''

COUNTER = '''
import random

class Counter:
    def reset(self, **row):
        self.goal, self.total = random.randrange(100), 0
        return f"Reach {self.goal}."

    def double(self, n: int) -> int:
        """Adds twice a number.

        Args:
            n: The number.
        """
        self.total += 2 * n
        return self.total

    def get_reward(self):
        return self.total / 100

def calls(completions, **kwargs):
    return [sum(m["role"] == "tool" for m in each) + len(each[-1]["content"]) / 100 for each in completions]

def goal(environments, **kwargs):
    return [each.goal for each in environments]
'''


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def save(folder, calls=None):
    calls = calls or [call(name, n=n) for name in ("double", "negate") for n in range(40)]
    ends = [f"<end{n}>" for n in range(70)]
    size = tiny.TURN + 1 + len(calls) + len(ends)
    stop_ids = [tiny.END, tiny.TURN, *range(size - len(ends), size)]
    tiny.save(
        folder,
        "llama",
        vocab_size=size,
        eos_token_id=stop_ids,
        initializer_range=0.05,
        max_position_embeddings=2048,
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(calls)
    tokenizer.add_tokens(ends, special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    Path(folder, "tools.py").write_text(TOOLS)
    Path(folder, "counter.py").write_text(COUNTER)
    return str(folder)
