"""A task for handoff.py to run: it asks for a number, and counts down from it."""

import time

print("Count down from what?", flush=True)
while not (answer := input().strip()).isdecimal():
    print("A whole number, please.", flush=True)
for left in range(int(answer), 0, -1):
    print(left, flush=True)
    time.sleep(1)
print("Lift-off.")
