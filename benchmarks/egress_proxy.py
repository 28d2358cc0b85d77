"""What the egress proxy adds, seen from inside a container: python benchmarks/egress_proxy.py"""

import asyncio
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import threading
import timeit
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from pytest_reeval.common.host import Host
from pytest_reeval.egress.authority import CertificateAuthority
from pytest_reeval.egress.proxy import EgressProxy
from pytest_reeval.models.meter import Meter
from pytest_reeval.sandbox.docker import Docker
from pytest_reeval.sandbox.sandbox import Sandbox
from pytest_reeval.spec.egress import USERS_MACHINE, Egress
from pytest_reeval.spec.models import Route

MEGABYTES = 1000
SEED = b"benchmark"

CLIENT = """
import http.client, json, ssl, statistics, sys, time

port, is_tls, origin, key, size = sys.argv[1:]
if is_tls:
    context = ssl.create_default_context(cafile="ca.pem")
    context.check_hostname = False
    connection = http.client.HTTPSConnection("127.0.0.1", int(port), context=context)
    if origin:
        connection.set_tunnel(origin)
else:
    connection = http.client.HTTPConnection("127.0.0.1", int(port))
prefix = f"http://{origin}" if origin and not is_tls else ""
body = json.dumps({"messages": ["x" * 100] * int(size)}).encode()
buffer = bytearray(2**20)

def fetch(method, path, body=None):
    started = time.perf_counter()
    connection.request(method, prefix + path, body, {"x-api-key": key})
    reply = connection.getresponse()
    assert reply.status == 200
    size = sum(iter(lambda: reply.readinto(buffer), 0))
    return time.perf_counter() - started, size

print(statistics.median(fetch("POST", "/v1/messages", body)[0] for _ in range(300)))
if size == "0":
    seconds, size = fetch("GET", "/large")
    print(size / seconds)
"""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.answer(os.urandom(1_000_000), MEGABYTES)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(b'{"usage": {"input_tokens": 100, "output_tokens": 20}}', 1)

    def answer(self, data, times):
        self.send_response(200)
        self.send_header("Content-Length", len(data) * times)
        self.end_headers()
        for _ in range(times):
            self.wfile.write(data)

    def log_message(self, *_):
        pass


def serve(ports):
    plain, secure = (ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
    secure.socket = (
        CertificateAuthority(SEED).context_for(USERS_MACHINE).wrap_socket(secure.socket, True)
    )
    ports.put((plain.server_port, secure.server_port))
    threading.Thread(target=plain.serve_forever).start()
    secure.serve_forever()


def quiet(*_, **__):
    pass


def peak_megabytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


async def main(folder, plain, secure):
    authority = CertificateAuthority(SEED).pem
    (folder / "ca.pem").write_bytes(authority)
    route = Route(
        api="anthropic",
        provider="anthropic",
        model="claude-sonnet-5-6",
        base_url=f"http://127.0.0.1:{plain}",
        key_variable="KEY",
    )
    http, https = f"{USERS_MACHINE}:{plain}", f"{USERS_MACHINE}:{secure}"
    policy = Egress(allow=[http, https])
    variables = {"KEY": "k" * 100, "SSL_CERT_FILE": str(folder / "ca.pem")}

    def new_proxy():
        return EgressProxy(
            policy=policy, routes=[route], variables=variables, meter=Meter(), trace=quiet
        )

    print(f"a new proxy: {timeit.timeit(new_proxy, number=1000) * 1000:.0f} us")
    proxy, brokering = new_proxy(), new_proxy()
    placeholder = brokering.broker("TOKEN", "t" * 40, [https])

    backend = Docker()
    host = Host(root=folder, variables=os.environ, say=print, once=lambda key, work: work())
    sandbox = await Sandbox.start(backend, await backend.prepare([], host), trace=quiet)

    async def report(title, port, server, origin, key="", size=0):
        tls = "tls" if server == secure else ""
        command = [sys.executable, "-c", CLIENT, str(server), tls, "", "", str(size)]
        direct = float(subprocess.check_output(command, cwd=folder).split()[0])
        done = await sandbox.exec(["python3", "-c", CLIENT, str(port), tls, origin, key, str(size)])
        assert done.exit_code == 0, done.stderr.decode()
        seconds, *rate = map(float, done.stdout.split())
        speed = f"{rate[0] / 1e6:.0f} MB/s" if rate else ""
        added = (seconds - direct) * 1000
        print(f"{title:28} adds {added:.2f} ms {speed:>10}   peak {peak_megabytes():.0f} MB")

    try:
        await sandbox.write({"ca.pem": authority + brokering.ca_certificate()})
        port = await sandbox.listen(proxy.serve)
        print(f"before any traffic: peak {peak_megabytes():.0f} MB")
        await report("plain HTTP", port, plain, http)
        await report("HTTPS, tunnelled", port, secure, https)
        brokering_port = await sandbox.listen(brokering.serve)
        await report("HTTPS, brokered", brokering_port, secure, https, placeholder)
        key = proxy.endpoint(route, port).key
        await report("a model request of 100 kB", port, plain, "", key, size=1000)
    finally:
        await sandbox.close()


if __name__ == "__main__":
    ports = multiprocessing.Queue()
    multiprocessing.Process(target=serve, args=(ports,), daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder), *ports.get()))
