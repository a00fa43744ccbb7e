"""Serves ``BenchmarkContext.call_peer``: pickled calls on stdin, and pickled results on stdout."""

import importlib
import os
import pickle

if __name__ == "__main__":
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Library output goes to stderr, not into the pickle stream.
    while requests.peek(1):
        target, arguments = pickle.load(requests)
        module, function = target.split(".")
        result = getattr(importlib.import_module(f"{__package__}.{module}"), function)(*arguments)
        pickle.dump(result, replies)
        replies.flush()
