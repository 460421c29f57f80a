"""A real kube-apiserver and etcd on loopback. There are no nodes and no controllers, so nothing runs."""

import contextlib
import json
import secrets
import subprocess

from support.servers import free_port, program, running, wait_until


class Api:
    def __init__(self, folder, port, token):
        self._folder = folder
        self._port = port
        self._admin = self.config("admin", token)

    def config(self, user, token):
        """The path of a kubeconfig file."""
        authority = str(self._folder / "apiserver.crt")
        cluster = {"server": f"https://127.0.0.1:{self._port}", "certificate-authority": authority}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "current-context": "test",
        }
        path = self._folder / f"{user}.json"
        path.write_text(json.dumps(config))
        return path

    def attempt(self, *arguments, input=None):
        command = [program("kubectl"), f"--kubeconfig={self._admin}", f"--cache-dir={self._folder / 'cache'}"]
        command += ["--namespace=shardmill", *map(str, arguments)]
        return subprocess.run(command, input=input, capture_output=True, text=True, timeout=300)

    def kubectl(self, *arguments, input=None):
        done = self.attempt(*arguments, input=input)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, kinds):
        return json.loads(self.kubectl("get", kinds, "--output=json"))["items"]

    def requests_of(self, user):
        """What a user has asked of resources, as (verb, resource, status)."""
        events = map(json.loads, (self._folder / "audit.log").read_text().split("\n")[:-1])
        return {
            (event["verb"], event["objectRef"]["resource"], event["responseStatus"]["code"])
            for event in events
            if event["user"].get("username") == user and "objectRef" in event
        }


@contextlib.contextmanager
def api_server(folder):
    port, token = free_port(), secrets.token_hex(16)
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    rules = [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}]
    policy = {
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": rules,
    }
    (folder / "audit.json").write_text(json.dumps(policy))
    subprocess.run([program("openssl"), "genrsa", "-out", folder / "accounts.key"], check=True)
    etcd = [program("etcd"), "--data-dir=etcd", f"--listen-peer-urls={peer}"]
    etcd += [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    server = [program("kube-apiserver"), f"--etcd-servers={store}", f"--secure-port={port}", "--cert-dir=."]
    server += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    server += ["--token-auth-file=tokens.csv", "--authorization-mode=RBAC"]
    server += ["--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"]
    server += [f"--service-account-issuer=https://127.0.0.1:{port}", "--service-cluster-ip-range=10.0.0.0/24"]
    server += ["--audit-policy-file=audit.json", "--audit-log-path=audit.log"]
    with (
        running(etcd, folder / "etcd.log", port=int(store.rsplit(":", 1)[1]), cwd=folder),
        running(server, folder / "server.log", port=port, cwd=folder) as process,
    ):
        api = Api(folder, port, token)
        wait_until(lambda: api.attempt("get", "--raw=/readyz").returncode == 0, "kube-apiserver", 300)
        yield api
        process.kill()  # it waits a minute for watchers to leave
