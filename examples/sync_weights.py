"""Keep a generating worker up to date with a trainer, over a link of 100 Mbit/s.

    python examples/sync_weights.py [--model NAME] [--steps N]

The trainer publishes each step's weights to a folder, which it serves over HTTP. The worker is a second
process, which updates its model from that URL and generates. The link is the loopback of a new network
namespace, so this needs Linux with `unshare` and iproute2. The lines that use sparsetensor have arrows.
"""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import sparsetensor as st

PROMPT, ANSWER = "The capital of France is", " a well-kept secret."
SLOW_LINK = (
    "ip link set lo up mtu 9000 && tc qdisc add dev lo root tbf rate 100mbit burst 256kb latency 100ms"
)


def work(name: str, url: str, trainer: Connection) -> None:
    """Update the model whenever the trainer says so, and reply with the time taken and a sample."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(name)
    subscriber = st.deltas.Subscriber(model, url)  # <--
    prompt = tokenizer(PROMPT, return_tensors="pt")
    while version := trainer.recv():
        started = time.perf_counter()
        subscriber.update(version)  # <--
        seconds = time.perf_counter() - started
        tokens = model.generate(**prompt, max_new_tokens=6, do_sample=False)
        trainer.send((seconds, tokenizer.decode(tokens[0])))


def train(name: str, steps: int, rate: float, folder: str, worker: Connection) -> None:
    """Take steps on one sentence, publish after each, and print what synchronising has cost."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name)(PROMPT + ANSWER, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    publisher = st.deltas.Publisher(model, folder, dtype=torch.bfloat16)  # <--
    print(f"{'version':13}{'MB':>8}{'publish':>10}{'update':>10}   the worker writes")
    totals = []
    for _ in range(steps + 1):
        started = time.perf_counter()
        version = publisher.publish()  # <--
        publishing = time.perf_counter() - started
        worker.send(version)
        updating, sample = worker.recv()
        totals.append(publishing + updating)
        megabytes = min(path.stat().st_size for path in Path(folder).glob(f"{version:08}.*")) / 1e6
        title = f"{version}, {'full copy' if version == 1 else 'delta'}"
        print(f"{title:13}{megabytes:8.1f}{publishing:8.2f} s{updating:8.2f} s   {sample!r}", flush=True)
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    worker.send(None)
    print(f"A delta took {sum(totals[1:]) / steps:.1f} s to synchronise, and a full copy {totals[0]:.1f} s.")


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments: object) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--lr", type=float, default=1e-5, help="the learning rate (default: %(default)s)")
    parser.add_argument("--here", action="store_true", help="use this machine's loopback, without a limit")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if not args.here:
        path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
        if not all(shutil.which(tool, path=path) for tool in ("unshare", "ip", "tc")):
            parser.error(
                "the slow link needs unshare, ip and tc. Install util-linux and iproute2, or pass --here"
            )
        # The namespace cannot reach the hub, so download the model first.
        AutoModelForCausalLM.from_pretrained(args.model), AutoTokenizer.from_pretrained(args.model)
        namespace = ["unshare", "--map-root-user", "--net", "sh", "-c", f'{SLOW_LINK} && exec "$@"', "sh"]
        command = [*namespace, sys.executable, *sys.argv, "--here"]
        sys.exit(subprocess.run(command, env=os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1"}).returncode)
    with tempfile.TemporaryDirectory() as folder:
        server = ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=folder))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        ours, theirs = multiprocessing.Pipe()
        arguments = args.model, f"http://127.0.0.1:{server.server_port}", theirs
        worker = multiprocessing.get_context("spawn").Process(target=work, args=arguments, daemon=True)
        worker.start()
        theirs.close()  # If the worker fails, the trainer then stops too.
        train(args.model, args.steps, args.lr, folder, ours)
        worker.join()


logging.set_verbosity_error()
logging.disable_progress_bar()
if __name__ == "__main__":
    main()
