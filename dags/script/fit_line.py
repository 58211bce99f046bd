"""Learn the slope of y = 3x, and save it in ./out. Put your own script in its place."""

import argparse
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--start", help="the folder of an earlier model")
args = parser.parse_args()

slope = float(Path(args.start, "slope.txt").read_text()) if args.start else 0.0
print(f"Starting from {slope:.3f}")
for step in range(args.steps):
    x = step % 10 / 10
    slope -= 0.1 * (slope * x - 3 * x) * x
print(f"Reached {slope:.3f}")

Path("out").mkdir(exist_ok=True)
Path("out/slope.txt").write_text(str(slope))
