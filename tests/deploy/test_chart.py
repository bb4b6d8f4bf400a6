import base64
import re

import pytest
from deployment import CHART, KEDA, ROOT, container, needs, pod, render, run, template

pytestmark = needs("helm")

EVERYTHING = KEDA | {
    "gpu": "true",
    "args": "{--max-model-len,4096}",
    "env[0].name": "A",
    "env[0].value": "b",
    "hubToken.value": "token",
    "apiKey.existingSecret": "keys",
    "cache.existingClaim": "models",
    "imagePullSecrets[0].name": "registry",
    "nodeSelector.pool": "gpu",
    "tolerations[0].operator": "Exists",
    "runtimeClassName": "nvidia",
    "podAnnotations.team": "search",
    "serviceMonitor.labels.release": "monitoring",
}
NO_ROUTER = {"router.enabled": "false"}


def selected(objects, selector, kind="Deployment"):
    def labels(item):
        return (item["spec"]["template"] if kind == "Deployment" else item)["metadata"]["labels"]

    return [name for (each, name), item in objects.items() if each == kind and selector.items() <= labels(item).items()]


def test_lint():
    run("helm", "lint", "--strict", CHART, "--set=image=transom:test")


@needs("kubernetes-validate")
def test_objects_follow_the_schemas(tmp_path):
    """It has no schema for a ServiceMonitor or a ScaledObject."""
    (path := tmp_path / "all.yaml").write_text("".join(map(template, [{}, EVERYTHING, NO_ROUTER])))
    report = run("kubernetes-validate", "--strict", path)
    assert report.count("passed for resource deployment") == 5


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": ""}, "Set image"),
        ({"keda.enabled": "true"}, "Set keda.prometheusUrl"),
        ({"args": "{--shutdown-timeout=90}"}, "The chart sets --shutdown-timeout"),
        (KEDA | {"keda.minReplicas": 0}, "at least 1"),
        ({"router.args": "{--retry-max-retries=1}"}, "remove router.args"),
        ({"router.image": "vllm/vllm-router:v0.1.17"}, "now HAProxy"),
        ({"router.policy": "consistent_hash"}, "must be one of cache_aware"),
        ({"replicas": 65}, "Raise router.maxReplicas"),
        (KEDA | {"keda.maxReplicas": 65}, "Raise router.maxReplicas"),
    ],
)
def test_refusals(values, message):
    with pytest.raises(AssertionError, match=message):
        template(values)


@pytest.mark.parametrize("timeout", [25, 300])
def test_nothing_cuts_a_drain_short(timeout):
    objects = render({"drain.timeoutSeconds": timeout})
    server = container(objects)
    assert f"--shutdown-timeout={timeout}" in server["args"]
    _, delay = server["lifecycle"]["preStop"]["exec"]["command"]
    for name in ("chat-transom", "chat-transom-router"):
        assert pod(objects, name)["spec"]["terminationGracePeriodSeconds"] > int(delay) + timeout
    liveness = server["livenessProbe"]
    assert (liveness["failureThreshold"] - 1) * liveness["periodSeconds"] > timeout


def test_the_pod_agrees_with_the_image():
    objects, dockerfile = render(), (ROOT / "Dockerfile").read_text()
    spec, server = pod(objects)["spec"], container(objects)
    assert spec["enableServiceLinks"] is False
    assert f"\nUSER {spec['securityContext']['runAsUser']}\n" in dockerfile
    assert f"TRANSOM_PORT={server['ports'][0]['containerPort']}\n" in dockerfile
    mounts = tuple(mount["mountPath"] for mount in server["volumeMounts"])
    for variable in ("HF_HOME", "NUMBA_CACHE_DIR", "TRITON_CACHE_DIR"):
        assert re.search(rf"{variable}=(\S+)", dockerfile).group(1).startswith(mounts)


def test_the_router_has_one_port_and_no_credentials():
    name = "chat-transom-router"
    objects = render({"apiKey.value": "secret"})
    config = objects["ConfigMap", name]["data"]["haproxy.cfg"]
    router = container(objects, name)
    (port,) = router["ports"]
    assert re.findall(r"^\s*(?:bind|stats|peers?)\b.*", config, re.M) == ['  bind "${LISTEN}"']
    assert router["env"] == [{"name": "LISTEN", "value": f":{port['containerPort']}"}]
    assert pod(objects, name)["spec"]["automountServiceAccountToken"] is False


def test_the_router_restarts_for_its_own_settings_only():
    def router_pod(values):
        return pod(render(values), "chat-transom-router")

    assert router_pod({"router.imbalance": 4}) != router_pod({})
    assert router_pod({"replicas": 5, "model": "other"}) == router_pod({})


def test_secrets():
    assert not container(render())["env"]
    objects = render(EVERYTHING)
    sources = {entry["name"]: entry.get("valueFrom", {}).get("secretKeyRef") for entry in container(objects)["env"]}
    assert sources["TRANSOM_API_KEY"] == {"name": "keys", "key": "api-key"}
    token = sources["HF_TOKEN"]
    assert base64.b64decode(objects["Secret", token["name"]]["data"][token["key"]]) == b"token"


def test_selectors_pick_the_right_pods():
    for values, front in ((NO_ROUTER, "chat-transom"), (KEDA, "chat-transom-router")):
        objects = render(values)
        assert selected(objects, objects["Service", "chat-transom"]["spec"]["selector"]) == [front]
    assert selected(objects, objects["Service", "chat-transom-discovery"]["spec"]["selector"]) == ["chat-transom"]
    (job,) = selected(objects, objects["ServiceMonitor", "chat-transom"]["spec"]["selector"]["matchLabels"], "Service")
    assert selected(objects, objects["Service", job]["spec"]["selector"]) == ["chat-transom"]
    for trigger in objects["ScaledObject", "chat-transom"]["spec"]["triggers"]:
        assert f'job="{job}"' in trigger["metadata"]["query"]
    assert "replicas" not in objects["Deployment", "chat-transom"]["spec"]  # an upgrade would undo KEDA's count
