"""Times bilinear `grid_sample` of 16×3 float32 images, at uniformly random points and along a smooth warp."""

import itertools
import sys

from benchmarks import harness, render
from benchmarks.names import GridSampleRow

_SIDES = {"cuda": [128, 512, 1024], "cpu": [128, 512]}
_PEERS = {"cuda": ["truefuse", "eager", "eager-graph", "inductor"], "cpu": ["truefuse", "eager"]}


def main():
    flags = harness.parser(__doc__)
    flags.add_argument("--sides", type=int, nargs="+", help="of images and outputs (default: 128 512, 1024 on a GPU)")
    flags.add_argument("--grids", nargs="+", choices=["uniform", "smooth"], default=["uniform", "smooth"])
    flags.add_argument("--quick", action="store_true", help="only zeros padding with unaligned corners")
    flags.add_argument("--peers", nargs="+")
    flags.set_defaults(seconds=0.05)
    options = flags.parse_args()
    sides, peers = options.sides or _SIDES[options.device], options.peers or _PEERS[options.device]
    modes = list(itertools.product(["zeros", "border"], [False, True]))
    tables = {
        grid: [
            GridSampleRow(*pair, *mode, smooth=grid == "smooth").name
            for pair in itertools.product(sides, repeat=2)
            for mode in (modes[:1] if options.quick or grid == "smooth" else modes)
        ]
        for grid in options.grids
    }
    workloads = [name for table in tables.values() for name in table]
    harness.check_names(flags, options.device, workloads, peers)
    with harness.cache_folder(options) as folder:
        results = harness.Session(options, folder, reuse=True).run(workloads, peers)
    for table in tables.values():
        print(render.markdown(results, table), end="\n\n")
    return harness.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
