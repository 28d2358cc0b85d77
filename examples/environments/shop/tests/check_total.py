import unittest

from cart.total import total


class Total(unittest.TestCase):
    def test_adds_prices(self):
        assert total([2, 3]) == 5
