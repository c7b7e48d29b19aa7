"""A stand-in for the W&B server, on loopback. It remembers runs, rows, files and artifacts.

The real client talks to it. Each answer has the fields that the client's own GraphQL document of
that name asks for: those of its Python part are in `wandb.sdk.artifacts._generated.operations`, and
those of wandb-core are strings in its binary. An operation that it does not know is an error, and
is kept in `unknown`, so a client that asks for something new fails a test.
"""

import gzip
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

ENTITY = "lab"
_DATE = "2026-01-01T00:00:00"
_ONE_PAGE = {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False}


class Refusal(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


@dataclass
class Run:
    name: str
    project: str
    display_name: str = ""
    config: dict = field(default_factory=dict)
    streams: dict = field(default_factory=dict)  # the lines of each streamed file
    was_preempted: bool = False
    exit_code: int | None = None
    used: list = field(default_factory=list)  # artifacts

    @property
    def rows(self):
        return [json.loads(line) for line in self.streams.get("wandb-history.jsonl", [])]

    @property
    def summary(self):
        return json.loads((self.streams.get("wandb-summary.json") or ["{}"])[-1])

    @property
    def metrics(self):
        """What `define_metric` said, by the key. Fields have the numbers of their protobuf."""
        return {entry.get("1"): entry for entry in self.config["_wandb"]["value"]["m"]}

    def values(self, key):
        return [(row["trainer/global_step"], row[key]) for row in self.rows if key in row]


@dataclass
class Artifact:
    id: str
    project: str
    collection: str
    type: str
    digest: str
    metadata: str | None
    aliases: list
    files: list = field(default_factory=list)
    version: int | None = None  # it gets one when it is committed
    is_deleted: bool = False


class WandbServer(ThreadingHTTPServer):
    """Clear `answering` to make it take requests and never answer, and `storing` for uploads."""

    daemon_threads = True
    request_queue_size = 256  # the client uploads many files at once

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}
        self.deleted_runs = set()
        self.artifacts = {}
        self.files = {}
        self.unknown = []
        self.lock = threading.Lock()
        self.answering = threading.Event()
        self.answering.set()
        self.storing = threading.Event()
        self.storing.set()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def stop(self):
        self.answering.set()
        self.storing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that was killed breaks its connections."""

    def delete_run(self, name):
        del self.runs[name]
        self.deleted_runs.add(name)

    def versions(self, collection):
        """The committed versions that were not deleted, oldest first."""
        own = [x for x in list(self.artifacts.values()) if x.collection == collection]
        kept = [x for x in own if x.version is not None and not x.is_deleted]
        return sorted(kept, key=lambda artifact: artifact.version)

    def content(self, artifact, name):
        return self.files[f"artifacts/{artifact.id}/{name}"]

    def stream(self, name, body):
        if name not in self.runs:
            raise Refusal(404, "run not found")
        run = self.runs[name]
        for file, chunk in body.get("files", {}).items():
            lines = run.streams.setdefault(file, [])
            lines[chunk["offset"] : chunk["offset"] + len(chunk["content"])] = chunk["content"]
        run.was_preempted |= body.get("preempting", False)
        run.exit_code = body.get("exitcode", run.exit_code)
        return {"exitcode": None, "limits": {}}

    def graphql(self, body):
        operation = re.search(r"(?:query|mutation)\s+(\w+)", body["query"])[1]
        if not hasattr(self, operation):
            self.unknown.append(body["query"])
            raise Refusal(400, f"the stand-in does not know {operation}")
        return {"data": getattr(self, operation)(body.get("variables") or {})}

    # The user and the server.

    def Viewer(self, _):
        viewer = {"id": "1", "entity": ENTITY, "username": ENTITY, "email": None, "flags": "{}"}
        return {"viewer": viewer | {"teams": {"edges": []}}}

    def GetDefaultEntity(self, _):
        return {"viewer": {"id": "1", "entity": ENTITY}}

    def ServerFeaturesQuery(self, _):
        return {"serverInfo": {"features": []}}

    def InputFields(self, _):
        return {"TypeInfo": {"inputFields": []}}

    def TypeFields(self, _):
        return {"TypeInfo": {"fields": []}}

    # Runs.

    def UpsertBucket(self, given):
        name = given.get("name") or given["id"]
        if name in self.deleted_runs:
            raise Refusal(409, f"run {name} was previously created and deleted; try a new run id")
        is_new = name not in self.runs
        run = self.runs.setdefault(name, Run(name, given.get("project")))
        run.display_name = given.get("displayName") or run.display_name
        run.config = json.loads(given.get("config") or "null") or run.config
        project = {"id": "1", "name": run.project, "entity": {"id": "1", "name": ENTITY}}
        bucket = {"id": name, "name": name, "displayName": run.display_name, "project": project}
        bucket["historyLineCount"] = len(run.rows)
        return {"upsertBucket": {"bucket": bucket, "inserted": is_new}}

    def RunResumeStatus(self, given):
        run = self.runs.get(given["name"])
        project = {"id": "1", "name": given["project"], "entity": {"id": "1", "name": ENTITY}}
        if run is None:
            return {"model": project | {"bucket": None}}
        bucket = {
            "id": run.name,
            "name": run.name,
            "displayName": run.display_name,
            "summaryMetrics": json.dumps(run.summary),
            "logLineCount": len(run.streams.get("output.log", [])),
            "historyLineCount": len(run.rows),
            "eventsLineCount": len(run.streams.get("wandb-events.jsonl", [])),
            "historyTail": json.dumps(run.streams.get("wandb-history.jsonl", [])[-1:]),
            "eventsTail": "[]",
            "config": json.dumps(run.config),
            "tags": [],
            "wandbConfig": '{"t": 1}',
        }
        return {"model": project | {"bucket": bucket}}

    def RunStoppedStatus(self, _):
        return {"project": {"run": {"stopped": False}}}

    def CreateRunFiles(self, given):
        files = [
            {"name": name, "uploadUrl": self._file_url(f"runs/{given['run']}/{name}")}
            for name in given["files"]
        ]
        return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}

    # Writing artifacts.

    def CreateArtifact(self, given):
        given = given["input"]
        earlier = self.versions(given["artifactCollectionName"])
        same = [x for x in earlier if x.digest == given["digest"]]
        if same and given.get("enableDigestDeduplication"):
            artifact = same[0]
        else:
            artifact = Artifact(
                f"artifact{len(self.artifacts)}",
                given["projectName"],
                given["artifactCollectionName"],
                given["artifactTypeName"],
                given["digest"],
                given.get("metadata"),
                [entry["alias"] for entry in given.get("aliases") or []],
            )
            self.artifacts[artifact.id] = artifact
        state = "PENDING" if artifact.version is None else "COMMITTED"
        sequence = {"latestArtifact": {"id": earlier[-1].id} if earlier else None}
        created = {"id": artifact.id, "state": state, "artifactSequence": sequence}
        return {"createArtifact": {"artifact": created}}

    def CreateArtifactManifest(self, given):
        manifest = self._manifest(given["artifactID"])
        return {"createArtifactManifest": {"artifactManifest": manifest}}

    def UpdateArtifactManifest(self, given):
        manifest = self._manifest(given["artifactManifestID"])
        return {"updateArtifactManifest": {"artifactManifest": manifest}}

    def CreateArtifactFiles(self, given):
        edges = []
        for file in given["input"]["artifactFiles"]:
            artifact = self.artifacts[file["artifactID"]]
            artifact.files.append(file["name"])
            path = f"artifacts/{artifact.id}/{file['name']}"
            node = {"storagePath": path, "uploadUrl": self._file_url(path), "uploadHeaders": []}
            edges.append({"node": node | {"artifact": {"id": artifact.id}}})
        return {"createArtifactFiles": {"files": {"edges": edges}}}

    def CommitArtifact(self, given):
        artifact = self.artifacts[given["artifactID"]]
        others = [x for x in self.artifacts.values() if x.collection == artifact.collection]
        others = [x for x in others if x.version is not None]
        for other in others:  # an alias names one version
            other.aliases = [alias for alias in other.aliases if alias not in artifact.aliases]
        artifact.version = len(others)
        return {"commitArtifact": {"artifact": {"id": artifact.id, "digest": artifact.digest}}}

    def DeleteArtifact(self, given):
        artifact = self.artifacts[given["input"]["artifactID"]]
        if artifact.aliases and not given["input"].get("deleteAliases"):
            raise Refusal(400, "cannot delete an artifact that has aliases")
        artifact.is_deleted = True
        return {"result": {"artifact": {"id": artifact.id}}}

    def UseArtifact(self, given):
        given = given.get("input", given)
        artifact = self.artifacts[given["artifactID"]]
        self.runs[given["runName"]].used.append(artifact)
        return {"useArtifact": {"artifact": {"id": artifact.id}}}

    # Reading artifacts.

    def ArtifactType(self, given):
        artifact = self._find(given["project"], given["name"])
        return {"project": {"artifact": artifact and {"artifactType": {"name": artifact.type}}}}

    def ArtifactByID(self, given):
        return {"artifact": self._described(self.artifacts[given["id"]])}

    def ArtifactMembershipByName(self, given):
        artifact = self._find(given["project"], given["name"])
        membership = artifact and self._membership(artifact)
        return {"project": {"artifactCollectionMembership": membership}}

    def ProjectArtifacts(self, given):
        versions = self.versions(given["collection"])
        edges = [{"version": f"v{x.version}", "node": self._described(x)} for x in versions]
        page = {"totalCount": len(edges), "pageInfo": _ONE_PAGE, "edges": edges}
        collection = {"__typename": "ArtifactSequence", "artifacts": page}
        return {"project": {"artifactType": {"artifactCollection": collection}}}

    def FetchArtifactManifest(self, given):
        url = self._file_url(f"manifests/{given['id']}")
        return {"artifact": {"currentManifest": {"file": {"directUrl": url}}}}

    def GetArtifactMembershipFileUrls(self, given):
        artifact = self._find(given["project"], f"{given['collection']}:{given['alias']}")
        urls = {name: self._file_url(f"artifacts/{artifact.id}/{name}") for name in artifact.files}
        nodes = [{"__typename": "File", "name": x, "directUrl": url} for x, url in urls.items()]
        files = {"pageInfo": _ONE_PAGE, "edges": [{"node": node} for node in nodes]}
        collection = {"__typename": "ArtifactSequence", "artifactMembership": {"files": files}}
        return {"project": {"artifactCollection": collection}}

    def FetchLinkedArtifacts(self, given):
        """An artifact is a member of its own collection, and of any that it was linked to."""
        membership = self._membership(self.artifacts[given["artifactID"]])
        return {"artifact": {"artifactMemberships": {"edges": [{"node": membership}]}}}

    def ArtifactUsedBy(self, given):
        artifact = self.artifacts[given["id"]]
        nodes = [
            {"__typename": "Run", "id": x.name, "name": x.name, "project": _project(x.project)}
            for x in self.runs.values()
            if artifact in x.used
        ]
        return {"artifact": {"usedBy": {"edges": [{"node": node} for node in nodes]}}}

    def Run(self, given):
        run = self.runs[given["name"]]
        return {"project": {"run": {"id": run.name, "name": run.name, "state": "finished"}}}

    def _find(self, project, name):
        collection, _, version = name.partition(":")
        for artifact in self.versions(collection):
            names = [*artifact.aliases, f"v{artifact.version}"]
            if artifact.project == project and (version or "latest") in names:
                return artifact
        return None

    def _file_url(self, path):
        return f"{self.url}/storage/{quote(path)}"

    def _manifest(self, artifact_id):
        url = self._file_url(f"manifests/{artifact_id}")
        return {"id": artifact_id, "file": {"id": "1", "uploadUrl": url, "uploadHeaders": []}}

    def _membership(self, artifact):
        return {
            "__typename": "ArtifactCollectionMembership",
            "id": artifact.id,
            "versionIndex": artifact.version,
            "createdAt": _DATE,
            "aliases": self._aliases(artifact),
            "artifactCollection": self._collection(artifact),
            "artifact": self._described(artifact),
        }

    def _collection(self, artifact):
        project = _project(artifact.project)
        return {"__typename": "ArtifactSequence", "name": artifact.collection, "project": project}

    def _aliases(self, artifact):
        about = {"__typename": "ArtifactAlias", "artifactCollection": self._collection(artifact)}
        names = [*artifact.aliases, f"v{artifact.version}"]
        return [about | {"id": alias, "alias": alias} for alias in names]

    def _described(self, artifact):
        return {
            "__typename": "Artifact",
            "id": artifact.id,
            "artifactSequence": self._collection(artifact),
            "versionIndex": artifact.version,
            "artifactType": {"name": artifact.type},
            "description": None,
            "metadata": artifact.metadata,
            "ttlDurationSeconds": -2,
            "ttlIsInherited": False,
            "tags": [],
            "historyStep": None,
            "state": "COMMITTED",
            "size": sum(len(self.content(artifact, name)) for name in artifact.files),
            "digest": artifact.digest,
            "commitHash": artifact.id,
            "fileCount": len(artifact.files),
            "createdAt": _DATE,
            "updatedAt": _DATE,
            "aliases": self._aliases(artifact),
        }


def _project(name):
    return {"id": "1", "internalId": "1", "name": name, "entity": {"name": ENTITY}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self._body()
        streamed = re.fullmatch(r"/files/[^/]+/[^/]+/([^/]+)/file_stream", self.path)
        try:
            with self.server.lock:
                if streamed:
                    answer = self.server.stream(streamed[1], json.loads(body))
                elif self.path == "/graphql":
                    answer = self.server.graphql(json.loads(body))
                else:
                    raise Refusal(404, "no such page")
            self._answer(200, json.dumps(answer).encode())
        except Refusal as refusal:
            errors = {"errors": [{"message": str(refusal)}]}
            self._answer(refusal.status, json.dumps(errors).encode())

    def do_PUT(self):
        body = self._body()
        if self.path.startswith("/storage/artifacts/"):
            self.server.storing.wait()
        self.server.files[unquote(self.path).removeprefix("/storage/")] = body
        self._answer(200, b"")

    def do_GET(self):
        self._body()
        content = self.server.files.get(unquote(self.path).removeprefix("/storage/"))
        self._answer(404 if content is None else 200, content or b"")

    def _body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.answering.wait()
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def _answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass
