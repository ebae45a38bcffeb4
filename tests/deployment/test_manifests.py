"""The container files, as far as they can be tested without an engine or a cluster."""

import asyncio
import re
import shlex
import shutil
import tomllib

import kubernetes_validate
import pytest
import yaml

from tests.deployment.programs import OPS, ROOT
from tests.support.process import run_bridge
from tests.support.wire import Endpoint, http, is_ready

SHUTDOWN_SECONDS = 10

COMPOSE = yaml.safe_load((OPS / "compose.yaml").read_text())
SERVICES = COMPOSE["services"]
OBJECTS = {o["kind"]: o for o in yaml.safe_load_all((OPS / "kubernetes.yaml").read_text())}
POD = OBJECTS["Deployment"]["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
PRE_STOP = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]


@pytest.mark.parametrize("version", ["1.28", "1.37"])
def test_the_kubernetes_objects_fit_the_api_schema(version):
    for each in OBJECTS.values():
        assert kubernetes_validate.validate(each, version, strict=True) == version


async def test_the_probes_pass_on_a_bridge_that_refuses_plain_http(private):
    instance = private(count=1, allow_insecure_loopback=False, trusted_proxies="10.244.0.0/16").a
    for probe in "startupProbe", "livenessProbe", "readinessProbe":
        assert (await http(instance, "GET", CONTAINER[probe]["httpGet"]["path"])).status_code == 200
    script = SERVICES["bridge-1"]["healthcheck"]["test"][-1].replace("8080", str(instance.port))
    exec(script, {})


async def test_the_pre_stop_hook_drains_with_no_program_but_a_shell_and_sleep(private, tmp_path):
    deployment = private(count=1, drain_seconds=0.2)
    endpoint = await Endpoint.join(deployment.a, deployment.login())
    for name in "sh", "sleep":
        (tmp_path / name).symlink_to(shutil.which(name))
    script, count = re.subn(r"(?<=^kill -USR1 )1\b", str(deployment.a.process.pid), PRE_STOP[-1])
    assert count == 1  # Otherwise the signal would go to this machine's process 1.
    env = {"PATH": str(tmp_path), "BRIDGE_DRAIN_SECONDS": "0.2"}
    hook = await asyncio.create_subprocess_exec(*PRE_STOP[:-1], script, env=env)
    assert await hook.wait() == 0
    assert await endpoint.ending() == (None, 1012)
    assert not await is_ready(deployment.a)


def test_the_grace_periods_outlast_a_shutdown():
    (drain,) = (int(v["value"]) for v in CONTAINER["env"] if v["name"] == "BRIDGE_DRAIN_SECONDS")
    pause = int(PRE_STOP[-1].split()[-1])
    assert POD["terminationGracePeriodSeconds"] > drain + pause + SHUTDOWN_SECONDS
    assert int(SERVICES["bridge-1"]["stop_grace_period"].removesuffix("s")) > SHUTDOWN_SECONDS


def test_every_variable_that_they_set_is_a_setting():
    texts = [(OPS / name).read_text() for name in ("Dockerfile", "compose.yaml", "kubernetes.yaml")]
    flags = re.findall(r"--([a-z-]+)", run_bridge("serve", "--help").stdout)
    used = {name.lower().replace("_", "-") for name in re.findall(r"BRIDGE_(\w+)", "".join(texts))}
    assert used and used <= set(flags)


def test_compose_exposes_only_nginx_and_the_instances_trust_only_it():
    assert [name for name, service in SERVICES.items() if "ports" in service] == ["nginx"]
    proxy = SERVICES["nginx"]["networks"]["default"]["ipv4_address"]
    upstreams = re.findall(r"server (bridge-\d)-private:", (OPS / "nginx.conf").read_text())
    trusted = [SERVICES[name]["environment"]["BRIDGE_TRUSTED_PROXIES"] for name in upstreams]
    assert trusted == [proxy, proxy]


def test_compose_joins_monkeycodes_network_and_keeps_stores_and_operations_ports_off_it():
    network = COMPOSE["networks"]["monkeycode"]
    assert network["external"] and network["name"].endswith(":-monkeycode-ai_monkeycode}")
    joined = {name for name, service in SERVICES.items() if "monkeycode" in service["networks"]}
    assert joined == {"nginx", "bridge-1", "bridge-2"}
    ours = {name: service["networks"]["default"] for name, service in SERVICES.items()}
    for name in "bridge-1", "bridge-2":
        settings = SERVICES[name]["environment"]
        assert settings["BRIDGE_OPS_HOST"] == ours[name]["ipv4_address"]
        assert ours[name]["aliases"] == [f"{name}-private"]
        for variable, store in ("BRIDGE_DATABASE_URL", "postgres"), ("BRIDGE_REDIS_URL", "redis"):
            assert re.findall(r"@([\w-]+)", settings[variable]) == ours[store]["aliases"]


def test_the_package_in_the_image_has_every_module_and_data_file():
    """The other tests run on an editable install, which would hide a missing one."""
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    patterns = ["*.py", *wheel["package-data"]["*"]]
    for package, folder in ("bridge", ROOT / "src/bridge"), ("bridge.db", ROOT / "db"):
        for file in folder.rglob("*"):
            if file.is_file() and file.suffix != ".pyc" and not file.name.startswith("."):
                owner = [part for part in file.parent.relative_to(folder).parts if part != "page"]
                assert ".".join([package, *owner]) in wheel["packages"]
                assert any(map(file.match, patterns)), file


def test_the_image_is_not_root_and_copies_only_what_the_context_holds():
    dockerfile = (OPS / "Dockerfile").read_text()
    assert re.search(r"^USER [1-9]", dockerfile.rpartition("\nFROM ")[2], re.M)
    copies = re.findall(r"^COPY (?!--from)(.*) \S+$", dockerfile, re.M)
    sources = set(shlex.split(" ".join(copies)))
    assert sources == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    assert all((ROOT / source).exists() for source in sources)
