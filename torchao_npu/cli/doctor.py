"""Report versions, and test each available back end against the reference."""

import argparse

from ..evaluation import ascend_probes, health
from ..kernels.backends import BACKENDS, unavailable_reason
from ..tables import format_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none: one run says everything that a bug report needs."""


def run(arguments: argparse.Namespace) -> int:
    print("\n".join(f"{name}: {version}" for name, version in health.versions().items()))
    failed = 0
    for name in BACKENDS[1:]:
        if reason := unavailable_reason(name):
            print(f"\n{name} back end: unavailable, since {reason}")
            continue
        device = health.backend_device(name)
        where = health.machine(device)["device"] if device.type == name else "simulated on the CPU"
        print(f"\n{name} back end: {where}")
        checks = list(health.check_backend(name))
        failed += sum(not check.passed for check in checks)
        rows = (
            (
                *c[:2],
                "ok" if c.passed else "FAILED",
                f"{c.error:.1e}",
                f"{c.seconds * 1e3:.3f}",
                c.route,
            )
            for c in checks
        )
        print(format_table(("scheme", "dtype", "result", "error", "ms", "route"), rows))
        if name == "npu":
            print(f"\n{format_table(ascend_probes.Answer._fields, ascend_probes.probe(device))}")
    print(f"\n{failed} checks failed." if failed else "\nEvery check passed.")
    return int(failed > 0)
