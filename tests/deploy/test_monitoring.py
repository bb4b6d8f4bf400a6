import json
import math
import re
from pathlib import Path

import pytest
import yaml
from deployment import DEPLOY, KEDA, free_port, held, needs, render, run, running

from serving import wait_for
from tiny import random_prompt

CONFIG, ALERTS = DEPLOY / "prometheus/prometheus.yml", DEPLOY / "prometheus/alerts.yml"
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/transom.json").read_text())
QUERIES = {
    f"{panel['title']}: {target['legendFormat']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
}
ZERO_HERE = {"Sequences: waiting", "Preemptions a minute: preemptions", "Process memory: GPU"}


@needs("promtool")
def test_promtool():
    tests = Path(__file__).with_name("alerts_test.yml")
    run("promtool", "check", "config", CONFIG)
    run("promtool", "test", "rules", tests)
    assert set(re.findall(r"alert: (\w+)", ALERTS.read_text())) == set(
        re.findall(r"alertname: (\w+)", tests.read_text())
    )


@pytest.fixture(scope="module")
def query(server, tmp_path_factory):
    """Asks a real Prometheus about a moment at which the server was under load."""
    folder, port = tmp_path_factory.mktemp("prometheus"), free_port()
    config = yaml.safe_load(CONFIG.read_text()) | {"global": {"scrape_interval": "250ms"}, "rule_files": [str(ALERTS)]}
    # The labels are those that the chart's ServiceMonitor leads to.
    labels = {"namespace": "llm", "job": "chat-transom-replicas"}
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{server.port}"], "labels": labels}]
    (folder / "config.yml").write_text(yaml.safe_dump(config))
    flags = [f"--config.file={folder}/config.yml", f"--storage.tsdb.path={folder}"]
    with running(["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"], port, "/-/ready") as http:

        def ask(expression, **moment):
            answer = http.get("/api/v1/query", params={"query": expression, **moment}).json()
            assert answer["status"] == "success", answer
            return answer["data"]["result"]

        wait_for(lambda: ask("up == 1"))
        server.http.post("/v1/completions", json={"prompt": "a", "n": 0})
        for seed in (1, 1, 2):
            server.openai.completions.create(model="m", prompt=random_prompt(300, seed), max_tokens=8)
        with held(server.http, "/v1/completions", prompt=random_prompt(600, seed=3)):
            moment, _ = wait_for(lambda: ask("transom_kv_uniform_bytes > 0"))[0]["value"]
        server.wait_until_idle()
        yield lambda expression: ask(expression, time=moment)


@needs("prometheus")
@pytest.mark.parametrize("name", QUERIES)
def test_dashboard_query(query, server, name):
    series = query(QUERIES[name].replace("$instance", f"127.0.0.1:{server.port}").replace("$__rate_interval", "1m"))
    values = [float(each["value"][1]) for each in series]
    assert values and all(map(math.isfinite, values))
    assert name in ZERO_HERE or max(values) > 0
    assert all(label in each["metric"] for each in series for label in re.findall(r"{{(\w+)}}", name))


@needs("prometheus")
def test_dashboard_variables_and_alerts_read_real_series(query):
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert query(selector.replace("$job", "chat-transom-replicas"))[0]["metric"][label]
    selectors = re.findall(r"\b(?:up|transom_\w+)\b(?:{.*?})?", ALERTS.read_text())
    assert len(selectors) >= 8
    assert [selector for selector in selectors if not query(selector)] == []


@needs("prometheus", "helm")
def test_keda_queries_give_one_number(query):
    triggers = render(KEDA)["ScaledObject", "chat-transom"]["spec"]["triggers"]
    assert {trigger["name"]: len(query(trigger["metadata"]["query"])) for trigger in triggers} == {
        "running": 1,
        "waiting": 1,
    }
