"""What the probe costs a rank."""

import statistics
from collections.abc import AsyncIterator
from typing import Any

from benchmarks.first_output import sandbox_namespace
from benchmarks.inspection.jobs import run_program
from benchmarks.table import Row, figure, mean_and_error
from benchmarks.testbed import Settings


async def cost(settings: Settings) -> AsyncIterator[Row]:
    async with sandbox_namespace(settings) as (_, namespace):

        async def measured(*arguments: object) -> Any:
            command = ["python", "-I", "/cost_program.py", *map(str, arguments)]
            return (await run_program(settings, namespace, "cost_program.py", command=command)).result

        times = await measured("start", max(5, settings.size(200)))
        probed, plain = ([1000 * seconds for seconds in times[way]] for way in ("probed", "plain"))
        later = statistics.mean(probed) - statistics.mean(plain)
        yield Row(
            "A rank's Python starts, with the probe",
            f"{mean_and_error(probed)} ms",
            f"{mean_and_error(plain)} ms (without)",
            f"+{figure(later)} ms",
            "≤ +20 ms",
            later <= 20,
        )
        for backend, title in (("none", ""), ("aot_eager", ", under `torch.compile`")):
            rates = await measured("steps", max(2, settings.size(12)), backend)
            ratios = [each / other for each, other in zip(rates["probed"], rates["plain"], strict=True)]
            yield Row(
                f"Steps a second, with the probe{title}",
                mean_and_error(rates["probed"]),
                f"{mean_and_error(rates['plain'])} (without)",
                f"{statistics.mean(ratios):.3f} ± {statistics.stdev(ratios) / len(ratios) ** 0.5:.3f}",
                "≥ 0.99",
                statistics.mean(ratios) >= 0.99,
            )
