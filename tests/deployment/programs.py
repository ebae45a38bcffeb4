"""Private copies of nginx and Prometheus, on the files that `ops/` ships."""

import json
import signal
from contextlib import suppress
from pathlib import Path

import httpx

from tests.support.servers import Server, program

ROOT = Path(__file__).parents[2]
OPS = ROOT / "ops"


class NginxServer(Server):
    STOP_SIGNAL = signal.SIGTERM

    def configure(self, text):
        self.folder.chmod(0o755)  # Under root, its workers run as another user.
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        paths = "".join(f"{kind}_temp_path {self.folder}/{kind};" for kind in kinds)
        text = text.replace("http {", f"http {{ access_log off; {paths}")
        (self.folder / "nginx.conf").write_text(text)

    def command(self):
        files = "-e", "stderr", "-c", self.folder / "nginx.conf"
        return [program("nginx"), *files, "-g", f"daemon off; pid {self.folder}/pid;"]


class Nginx(NginxServer):
    """`ops/nginx.conf`, with only its addresses and paths changed."""

    def __init__(self, certificate, bridge_ports, ingress_port):
        super().__init__()
        self.tls, self.url = certificate.context, f"https://127.0.0.1:{self.port}"
        text = (OPS / "nginx.conf").read_text()
        for shipped, ours in {
            "bridge-1-private:8080": f"127.0.0.1:{bridge_ports[0]}",
            "bridge-2-private:8080": f"127.0.0.1:{bridge_ports[1]}",
            "monkeycode-ai-ingress:80": f"127.0.0.1:{ingress_port}",
            "listen 443": f"listen 127.0.0.1:{self.port}",
            "/etc/nginx/tls/fullchain.pem": certificate.cert,
            "/etc/nginx/tls/privkey.pem": certificate.key,
        }.items():
            assert text.count(shipped) == 1, shipped
            text = text.replace(shipped, str(ours))
        self.configure(text)


class Prometheus(Server):
    def __init__(self, instances):
        super().__init__()
        targets = [instance.ops_url.removeprefix("http://") for instance in instances]
        configuration = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(OPS / "alerts.yaml")],
            "scrape_configs": [{"job_name": "bridge", "static_configs": [{"targets": targets}]}],
        }
        (self.folder / "prometheus.yml").write_text(json.dumps(configuration))

    def command(self):
        files = "--config.file=prometheus.yml", "--storage.tsdb.path=data"
        return [program("prometheus"), *files, f"--web.listen-address=127.0.0.1:{self.port}"]

    def _get(self, path, **params):
        url = f"http://127.0.0.1:{self.port}{path}"
        return httpx.get(url, params=params, trust_env=False, verify=False, timeout=15)

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self._get("/-/ready").is_success

    def query(self, expression):
        answer = self._get("/api/v1/query", query=expression).json()
        assert answer["status"] == "success", (expression, answer)
        return answer["data"]["result"]
