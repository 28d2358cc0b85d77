#!/bin/sh
reward=0
test -f all.txt &&
  grep -q a all.txt &&
  grep -q b all.txt &&
  grep -q c all.txt &&
  test "$(wc -l < all.txt)" -eq 3 &&
  cat all.txt &&
  reward=1
echo "$reward" > /logs/verifier/reward.txt
