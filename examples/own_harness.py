"""An agent of your own, which calls the model through OpenAI's client (`pip install openai`) and rewrites its history.

etude eval MODEL task.name=agent task.harness=examples/own_harness.py:run task.test=examples/own_harness.jsonl

The same task settings train. The model reads one page at a time, and remembers nothing but its own last reply.
"""

from openai import AsyncOpenAI, DefaultAsyncHttpxClient

from etude import ChatEndpoint, Row

HTTP = DefaultAsyncHttpxClient()  # Shared, since making one takes some 30 ms.


async def run(row: Row, endpoint: ChatEndpoint) -> bool:
    client = AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key, http_client=HTTP)
    notes = ""
    for page in row["pages"]:
        messages = [{"role": "user", "content": f"{row['prompt']}\n{notes}\n{page}"}]
        answer = await client.chat.completions.create(model=endpoint.model, messages=messages)
        notes = answer.choices[0].message.content
    return notes.strip() == row["answer"]
