import pytest

from pytest_reeval.egress.addresses import objection

NEVER = """
    127.0.0.1 127.8.8.8 0.0.0.0 0.1.2.3 :: ::1 169.254.169.254 169.254.170.2 fe80::1 fe80::1%eth0
    100.100.100.200 168.63.129.16 192.0.0.192 fd00:ec2::254 ::ffff:127.0.0.1 ::ffff:8.8.8.8
    ::127.0.0.1 64:ff9b::a9fe:a9fe 64:ff9b:1::1 2002:7f00:1:: 2001::1 224.0.0.1 ff02::1
    255.255.255.255
"""


@pytest.mark.parametrize("address", NEVER.split())
def test_some_addresses_are_refused_even_when_listed(address):
    assert objection(address, listed=True)


@pytest.mark.parametrize(
    "address", ["10.0.0.1", "172.17.0.1", "192.168.1.1", "100.64.0.1", "fd12::1", "fec0::1"]
)
def test_a_private_address_must_be_listed(address):
    assert "private" in objection(address, listed=False)
    assert objection(address, listed=True) is None


@pytest.mark.parametrize("address", ["8.8.8.8", "172.32.0.1", "2606:4700::1111"])
def test_a_public_address_is_fine(address):
    assert objection(address, listed=False) is None
