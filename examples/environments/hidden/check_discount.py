import unittest

from cart.total import total


class Discount(unittest.TestCase):
    def test_is_taken_off(self):
        assert total([2, 3], discount=1) == 4

    def test_never_goes_below_zero(self):
        assert total([2, 3], discount=9) == 0
