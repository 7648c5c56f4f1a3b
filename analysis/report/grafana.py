"""The Grafana dashboard for the live gauges. `python -m feedbench.analysis.report.grafana` prints it."""

import json
from typing import Any

from feedbench.actors.contracts.gauges import GAUGES, JOB

_SOURCE = {"type": "prometheus", "uid": "${source}"}
_UNITS = {"pct": "percent", "gb": "decgbytes", "sec": "short"}


def query(gauge: str) -> str:
    """From the Pushgateway or, where the sweep pushes to none, from Ray's own metrics.

    A killed driver cannot remove what it pushed, so a group counts only while it is being pushed.
    """
    chosen = 'loader=~"$loader", dataset=~"$dataset"'
    fresh = f'time() - push_time_seconds{{job="{JOB}"}} < 15'
    labels = "loader, dataset, batch_size, node, gpu"
    pushed = f'{gauge}{{job="{JOB}", {chosen}}} and on (run) ({fresh})'
    return f"max by ({labels}) ({pushed}) or max by ({labels}) (ray_{gauge}{{{chosen}}})"


def dashboard() -> dict[str, Any]:
    panels = [
        {
            "id": index + 1,
            "type": "timeseries",
            "title": meaning,
            "datasource": _SOURCE,
            "gridPos": {"x": 12 * (index % 2), "y": 8 * (index // 2), "w": 12, "h": 8},
            "fieldConfig": {"defaults": {"unit": _UNITS[gauge.rpartition("_")[2]], "min": 0}, "overrides": []},
            "targets": [
                {
                    "refId": "A",
                    "expr": query(gauge),
                    "legendFormat": "{{loader}} {{dataset}} bs{{batch_size}} {{node}}"
                    + (" GPU {{gpu}}" if gauge.startswith("gpu") else ""),
                }
            ],
        }
        for index, (gauge, meaning) in enumerate(GAUGES.items())
    ]
    choices = [
        {
            "name": label,
            "type": "query",
            "datasource": _SOURCE,
            "query": f'label_values({{__name__=~"(ray_)?cpu_util_pct"}}, {label})',
            "refresh": 2,
            "multi": True,
            "includeAll": True,
            "allValue": ".*",
            "current": {"text": "All", "value": "$__all"},
        }
        for label in ("loader", "dataset")
    ]
    return {
        "uid": JOB,
        "title": "feedbench",
        "schemaVersion": 39,
        "refresh": "5s",
        "time": {"from": "now-15m", "to": "now"},
        "templating": {"list": [{"name": "source", "type": "datasource", "query": "prometheus"}, *choices]},
        "panels": panels,
    }


if __name__ == "__main__":
    print(json.dumps(dashboard(), indent=1))
