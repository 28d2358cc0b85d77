import asyncio
import datetime
import shutil
import ssl
import struct
import subprocess
from contextlib import suppress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given
from hypothesis import strategies as st

from pytest_reeval.sandbox.docker import Docker
from pytest_reeval.sandbox.docker.attach import Demultiplexer

from ...seeded import seeded

pieces = st.lists(st.tuples(st.sampled_from([1, 2]), st.binary(max_size=40)), max_size=8)


@seeded()
@given(pieces, st.integers(1, 50))
def test_stdout_is_picked_out_however_it_is_cut(pieces, size):
    data = b"HTTP/1.1 101 UPGRADED\r\n\r\n"
    data += b"".join(struct.pack(">BxxxI", stream, len(piece)) + piece for stream, piece in pieces)

    async def receive():
        reader = asyncio.StreamReader()
        protocol = Demultiplexer(reader)
        for start in range(0, len(data), size):
            protocol.data_received(data[start : start + size])
        reader.feed_eof()
        return await protocol.response, await reader.read()

    stdout = b"".join(piece for stream, piece in pieces if stream == 1)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        assert runner.run(receive()) == (b"HTTP/1.1 101 UPGRADED", stdout)


def write_certificates(folder):
    """One certificate, which is the authority, the server's and the client's."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=localhost")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    for file in ("ca.pem", "cert.pem"):
        (folder / file).write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )


@pytest.fixture
async def engine_over_tls(docker_engine, tmp_path, monkeypatch):
    """The address of a front on the engine that asks for the client's certificate."""
    write_certificates(tmp_path)
    monkeypatch.setenv("DOCKER_CERT_PATH", str(tmp_path))
    monkeypatch.setenv("DOCKER_TLS_VERIFY", "1")
    monkeypatch.setattr(
        "pytest_reeval.sandbox.docker.cleanup.clean_up_if_killed", lambda kind, host: None
    )
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "ca.pem")
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    context.verify_mode = ssl.CERT_REQUIRED
    path = docker_engine.get_adapter(docker_engine.base_url).socket_path
    connections = {}

    async def pipe(reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
        writer.transport.abort()

    async def relay(reader, writer):
        connections[asyncio.current_task()] = writer
        engine_reader, engine_writer = await asyncio.open_unix_connection(path)
        await asyncio.gather(pipe(reader, engine_writer), pipe(engine_reader, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", ssl=context, port=0) as server:
        yield f"tcp://localhost:{server.sockets[0].getsockname()[1]}"
        for writer in connections.values():
            writer.transport.abort()
        await asyncio.gather(*connections)


async def test_a_remote_engine_works_as_a_local_one(engine_over_tls, start, plain):
    sandbox = await start(Docker(image=plain.image, host=engine_over_tls))
    data = bytes(range(256)) * 8000
    assert (await sandbox.exec("cat", stdin=data)).stdout == data


async def test_a_context_brings_its_own_certificates(
    engine_over_tls, start, plain, require, tmp_path, monkeypatch
):
    require(shutil.which("docker"), "needs the docker command")
    for variable in ("DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY"):
        monkeypatch.delenv(variable)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "config"))
    settings = f"host={engine_over_tls},ca=ca.pem,cert=cert.pem,key=key.pem"
    create = ["docker", "context", "create", "secure", "--docker", settings]
    subprocess.run(create, cwd=tmp_path, check=True, capture_output=True)

    sandbox = await start(Docker(image=plain.image, host="secure"))

    assert (await sandbox.exec("true")).exit_code == 0
