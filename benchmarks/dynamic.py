"""Compares a dynamic build with a static one at the same shape, and a cached build in a new process with a cold one."""

import sys

from benchmarks import harness, render


def main():
    flags = harness.parser(__doc__)
    flags.add_argument("--workloads", nargs="+", default=["resnet50_b1", "bert_b1_s128"])
    options = flags.parse_args()
    harness.check_names(flags, options.device, options.workloads, [])
    options.setting += [("cache_built_engines", True), ("reuse_cached_engines", True)]
    with harness.cache_folder(options) as folder:
        cold = harness.Session(options, folder)
        results = cold.run(options.workloads, ["truefuse", "truefuse-dynamic"])
        warm = harness.Session(options, folder)
        warm.deadline, output, options.output = cold.deadline, options.output, None
        results["rows"] += [
            {**row, "peer": "truefuse-cached"} for row in warm.run(options.workloads, ["truefuse"])["rows"]
        ]
    harness.save(results, output)

    rows = {(row["workload"], row["peer"]): row for row in results["rows"] if harness.is_valid(row)}

    def compare(workload, peer, key, scale):
        pair = [rows.get((workload, name), {}).get(key) for name in ("truefuse", peer)]
        cells = ["failed" if value is None else render.number(value * scale) for value in pair]
        return [*cells, "" if None in pair else f"{pair[1] / pair[0]:.2f}"]

    header = ["Workload", "Static, ms", "Dynamic, ms", "Ratio", "Cold build, s", "Cached build, s", "Ratio"]
    body = [
        [
            name,
            *compare(name, "truefuse-dynamic", "seconds", 1e3),
            *compare(name, "truefuse-cached", "build_seconds", 1),
        ]
        for name in options.workloads
    ]
    print(render.table(header, body))
    return harness.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
