"""Which plots a run gets, and what each shows."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import matplotlib.style

from fabench.catalogue import OPS, Operation
from fabench.report.document import Plot, printable, shortened
from fabench.report.figures import format_figure
from fabench.report.plots.canvas import RC, Sheet, kernel_styles
from fabench.report.plots.roofline import draw_roofline
from fabench.report.plots.scales import Scale
from fabench.report.plots.series import Curves, Series, span_of
from fabench.report.plots.tradeoff import draw_tradeoff, panels_of
from fabench.report.run_sections import crosses_baseline, describe_run, speed_footnotes
from fabench.results import Estimate, Record, Run, average, estimate_of
from fabench.suite import format_length
from fabench.verdict.advice import PREFILL_HBM_PCT, SRAM_LOW_PCT
from fabench.verdict.wording import CROSSES_MARK, is_8_bit


def _spell_time(us: float) -> str:
    return f"{us / 1e6:g} s" if us >= 1e6 else f"{us / 1e3:g} ms" if us >= 1e3 else f"{us:g} us"


_LENGTH = Scale("length in tokens", log=True, spell=lambda tokens: format_length(round(tokens)))
_OUTLIERS = Scale("share of outliers in the inputs", log=True, spell=lambda share: f"{100 * share:g}%")
_LATENCY = Scale("latency", log=True, shared=False, spell=_spell_time, figure="us")
_ENERGY = Scale("mJ", log=True, shared=False, figure="mJ")
_SPEEDUP = Scale("speedup", log=True, guides={1: "baseline"}, spell=lambda value: f"{value:g}x", figure="times")
# Linear: a log axis that reaches down to the 16-bit errors would squeeze the 8-bit ones into one line.
_ERROR = Scale("relative error", figure="error")
_HBM = Scale("% of the HBM peak", guides={PREFILL_HBM_PCT: "high for prefill", 100: "peak"}, figure="percent")
_SRAM = Scale("% of an SM's shared memory", guides={SRAM_LOW_PCT: "low", 100: "capacity"}, figure="percent")


def draw_plots(run: Run, history: Sequence[Run] = ()) -> list[Plot]:
    with matplotlib.style.context(["default", RC]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        plotter = _Plotter(run)
        plots = [plotter.trend([*history, run]) if history else None, *plotter.speeds(), *plotter.errors()]
        return [plot for plot in plots if plot]


class _Plotter:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.records = [record for record in run.records if record.status == "ok"]
        self.series = Series(run)
        self.styles = kernel_styles(kernel for workload in run.suite.workloads for kernel in workload.kernels)

    def speeds(self) -> Iterator[Plot | None]:
        records = self.records
        rivals = [record for record in records if record.kernel != record.baseline]
        baselines = ", ".join(dict.fromkeys(record.baseline for record in rivals))
        models = [record for record in records if record.case.operation.whole_model]
        one = len({record.baseline for record in rivals}) == 1
        over = replace(_SPEEDUP, guides={1: shortened(printable(baselines), 24)}) if one else _SPEEDUP
        speedup = self.against_length("speedup", f"Speedup over the baseline ({baselines})", rivals, "speedup", over)
        yield speedup and speedup._replace(leads=True)
        served = any(record.case.operation.served for record in models)
        latency = "Time to serve all requests" if served else "Time to first token" if models else "Latency"
        yield self.against_length("latency", latency, records, "latency_us", _LATENCY)
        yield self.against_length("energy", "Energy of one call", records, "energy_mj", _ENERGY)
        yield from map(self.throughput, OPS.values())
        yield self.against_length("token", "Time per token", models, "token_ms", Scale("ms", figure="ms"))
        yield self.against_length("memory", "Peak memory, weights included", models, "peak_mib", Scale("MiB"))
        yield self.against_length("hbm", "HBM throughput, counted by Nsight Compute", records, "hbm_pct", _HBM)
        yield self.against_length("sram", "SRAM occupancy", records, "sram_pct", _SRAM)
        yield self.roofline()

    def throughput(self, op: Operation) -> Plot | None:
        if op.plot is None:
            return None
        records, name = [record for record in self.records if record.case.operation is op], op.name.capitalize()
        if op.bound == "compute":
            return self.against_length(op.plot, f"{name} throughput", records, "tflops", Scale("TFLOP/s"))
        peak = self.run.environment.peak_hbm_gbps
        bandwidth = Scale("GB/s", guides={peak: "HBM peak"} if peak else {})
        return self.against_length(op.plot, f"{name}: bytes that must move", records, "effective_gbps", bandwidth)

    def against_length(self, name: str, title: str, records: Sequence[Record], metric: str, y: Scale) -> Plot | None:
        points = self.series.points(records, metric)
        if not points:
            return None
        curves, rest = self.series.split(points, "kv_len")
        records = [record for record in records if getattr(record, metric)]
        title = f"CPU times, no speed result. {title}" if self.run.environment.device == "cpu" else title
        sheet = self.sheet(title, records, marked=metric == "speedup")
        sheet.curves(curves, self.styles, _LENGTH, y)
        sheet.marks([(y, self.series.rows(rest))], self.styles)
        sheet.note(self.series.names.caption)
        if metric not in ("hbm_pct", "sram_pct"):
            self.footnotes(sheet, records, marked=metric == "speedup")
        return Plot(name, title, sheet.png())

    def errors(self) -> Iterator[Plot]:
        """Of the workloads with a kernel of 8 bits or fewer, whose 16-bit kernels give the scale."""
        chosen = {record.case.workload for record in self.records if is_8_bit(record)}
        records = [record for record in self.records if record.case.workload in chosen]
        points = self.series.points(records, "rel_error")
        by_share, rest = self.series.split([point for point in points if point.case.outlier_share], "outlier_share")
        in_a_share_curve = {id(point) for point in points if point.case.outlier_share} - set(map(id, rest))
        by_length, rest = self.series.split(points, "kv_len")
        rows = self.series.rows(point for point in rest if id(point) not in in_a_share_curve)
        seeds = ", averaged over seeds" if len({record.case.input_seed for record in records}) > 1 else ""
        wide = [record.rel_error for record in records if record.rel_error and not is_8_bit(record)]
        floor = f" The 16-bit kernels' errors are at most {format_figure('rel_error', max(wide))}." if wide else ""
        caption = self.series.names.caption
        if panels := panels_of(records):
            title = "CPU times, no speed result. " * (self.run.environment.device == "cpu") + "Speed against error"
            sheet = self.sheet(title, records)
            draw_tradeoff(sheet, panels, self.styles)
            self.footnotes(sheet, records, marked=False)
            yield Plot("tradeoff", title, sheet.png())
        if by_length or rows:
            title = f"Error against float64{seeds}"
            sheet = self.sheet(title, records)
            sheet.curves(by_length, self.styles, _LENGTH, _ERROR)
            sheet.marks([(_ERROR, rows)], self.styles)
            sheet.note(caption + floor)
            yield Plot("error", title, sheet.png())
        if by_share:
            title = f"Error against the share of outliers{seeds}"
            sheet = self.sheet(title, [record for record in records if record.case.outlier_share])
            sheet.curves(by_share, self.styles, _OUTLIERS, _ERROR)
            sheet.note(caption + floor)
            yield Plot("error_outliers", title, sheet.png())
        parts = [
            (Scale(label, figure="error"), self.series.rows(self.series.points(records, metric)))
            for metric, label in (("quant_error", "from quantising the inputs"), ("kernel_error", "from the kernel"))
        ]
        if any(rows for _, rows in parts):
            title = f"The two parts of the error{seeds}"
            sheet = self.sheet(title, [record for record in records if record.quant_error or record.kernel_error])
            sheet.marks(parts, self.styles)
            sheet.note(caption)
            yield Plot("error_parts", title, sheet.png())

    def roofline(self) -> Plot | None:
        records = [record for record in self.records if record.tflops and (record.hbm_gbps or record.effective_gbps)]
        if not records or not self.run.environment.peak_hbm_gbps:
            return None
        sheet = self.sheet("Roofline", records)
        draw_roofline(sheet, records, self.run.environment, self.styles, self.series.names)
        return Plot("roofline", "Roofline", sheet.png())

    def trend(self, runs: Sequence[Run]) -> Plot | None:
        """Each line averages the cases of the last run that every run of that kernel has, over the same baseline."""
        groups = defaultdict(list)
        for record in self.records:
            if record.speedup and record.kernel != record.baseline:
                groups[f"{record.case.workload}, over {record.baseline}", record.kernel].append(record)
        panels: dict[str, Curves] = {}
        for (name, kernel), records in groups.items():
            found = {number: speedups for number, run in enumerate(runs, 1) if (speedups := _speedups(run, records))}
            if common := set.intersection(*map(set, found.values())):
                means = {
                    float(n): average([each[case] for case in common], geometric=True) for n, each in found.items()
                }
                panel = panels.setdefault(name, Curves(name))
                panel.lines[kernel] = {number: mean.value for number, mean in means.items()}
                panel.spans[kernel] = {number: span for number, mean in means.items() if (span := span_of(mean))}
        if not panels:
            return None
        on_cpu = any(run.environment.device == "cpu" for run in runs)
        title = f"{'CPU times, no speed result. ' if on_cpu else ''}Trend of the speedup, as a geometric mean"
        records = [record for group in groups.values() for record in group]
        sheet = self.sheet(title, records, marked=True)
        sheet.curves(list(panels.values()), self.styles, Scale("run"), _SPEEDUP)
        for number, run in list(enumerate(runs, 1))[-12:]:
            sheet.note(f"{number}: {describe_run(run)}")
        self.footnotes(sheet, records, marked=True)
        return Plot("trend", title, sheet.png())

    def sheet(self, title: str, records: Sequence[Record], marked: bool = False) -> Sheet:
        shown = {record.kernel for record in records}
        crossing = {record.kernel for record in records if marked and crosses_baseline(self.run, record)}
        legend = {
            kernel + (f" {CROSSES_MARK}" if kernel in crossing else ""): style
            for kernel, style in self.styles.items()
            if kernel in shown
        }
        return Sheet(printable(title), legend)

    def footnotes(self, sheet: Sheet, records: Sequence[Record], marked: bool) -> None:
        notes = speed_footnotes(self.run, records)
        sheet.note(" ".join(note for note in notes if marked or not note.startswith(CROSSES_MARK)))


def _speedups(run: Run, records: Sequence[Record]) -> dict[str, Estimate]:
    """What this run measured for the same cases, kernels and baselines."""
    twins = ((record, run.record(record.case_id, record.kernel)) for record in records)
    alike = (twin for own, twin in twins if twin and twin.baseline == own.baseline)
    return {twin.case_id: speedup for twin in alike if (speedup := estimate_of(twin, "speedup"))}
