#!/bin/sh
reward=0
BENCHMARK_CHECKS && cat all.txt && reward=1
echo "$reward" > /logs/verifier/reward.txt
