"""`shardmill view`, served from a thread of the test's own process."""

import json
import threading
from contextlib import contextmanager

import httpx
import numpy as np

from shardmill.view.opening import open_server


class Client(httpx.Client):
    """Asks as the page does."""

    def ask(self, name, /, **query):
        answer = self.get(name, params=query)
        assert answer.status_code == 200, answer.text
        return answer.json() if answer.headers["content-type"] == "application/json" else answer.content

    def rows(self, **query):
        return np.frombuffer(self.ask("rows", **query), "<i4").tolist()

    def decide(self, rows, decision, label=""):
        return self.post("decide", params={"decision": decision, "label": label}, content=json.dumps(rows))


@contextmanager
def viewing(dataset, decisions=None):
    with open_server(str(dataset), decisions and str(decisions)) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            with Client(base_url=server.link, trust_env=False, verify=False, timeout=120) as client:
                yield client
        finally:
            server.shutdown()
            thread.join()
