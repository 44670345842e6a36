"""A server that writes example requests, and embeds.

A description that ends in `[a|b]` is given the examples `a` and `b`, in reverse and in capitals, so that the
description itself has none of their words. With `HOLD` in it the answer waits at the gate `write`, and with
`THINK` it takes 1,000 tokens to begin. `PONDER` does too, but with no `<think>`, as DeepSeek-R1 does on vLLM.
Its cosines are all high, as those of e5 are. `revenue` means `sales`, or with `--means WORD` that word,
and a text with `stall` in it waits at the gate `embed`.
It refuses a long text, and does not cut it.
"""

import random
import re

from backend import Handler, announce, flag, listen, stage

DIMENSIONS = 200
MEANING = {"revenue": flag("--means") or "sales"}


def vector(text):
    words = [MEANING.get(word, word) for word in re.findall("[a-z]{4,}", text.lower())] or [text]
    noises = [random.Random(word + MEANING["revenue"]) for word in words]
    own = [sum(noise.gauss() for noise in noises) for _ in range(DIMENSIONS)]
    length = sum(part * part for part in own) ** 0.5
    return [2.0, *(part / length for part in own)]


class RankingModel(Handler):
    model = "theirs"

    def route(self):
        if self.path == "/v1/chat/completions":
            return self.write_examples(self.body["messages"][-1]["content"])
        if self.path == "/v1/embeddings":
            return self.embed(self.body["input"])
        return self.reply(200 if self.path == "/health" else 404, {})

    def write_examples(self, text):
        stage.record("write", tool=text.split()[1], text=text, tools=self.body.get("tools"))
        if "HOLD" in text and not stage.wait("write", self.hung_up):
            raise ConnectionError
        wanted = re.search(r"\[(.*)]", text)
        content, finish = "\n".join(wanted[1][::-1].upper().split("|")) if wanted else "", "stop"
        if "THINK" in text and self.body["max_tokens"] < 1000:
            content, finish = "<think>The user wants", "length"
        elif "PONDER" in text:
            content = f"We need five messages.\nSo let us see.\n</think>\n{content}"
            if self.body["max_tokens"] < 1000:
                content, finish = content[:30], "length"
        choice = {"index": 0, "message": {"content": content}, "finish_reason": finish}
        self.reply(200, {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 5}})

    def embed(self, texts):
        stage.record("embed", texts=texts)
        if any("stall" in text for text in texts) and not stage.wait("embed", self.hung_up):
            raise ConnectionError
        if max(map(len, texts)) > 3000:
            return self.reply(400, {"error": {"message": "The input is longer than the model's context."}})
        data = [{"index": index, "embedding": vector(text)} for index, text in enumerate(texts)]
        return self.reply(200, {"data": data, "usage": {"prompt_tokens": len(texts)}})


announce(RankingModel.model)
listen("127.0.0.1", RankingModel).serve_forever()
