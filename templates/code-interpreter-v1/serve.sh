#!/bin/sh
# Keeps the interpreter running. Its kernels end with it.
while :; do
  PYTHONPATH=/opt/berth python3 -P -m interpreter
  sleep 1
done
