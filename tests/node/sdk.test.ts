// E2B's Node SDK against the server that the variables of `berth env` name.

import assert from "node:assert/strict";
import { randomBytes, randomUUID } from "node:crypto";
import { after, test, type TestContext } from "node:test";

import {
  AuthenticationError,
  CommandExitError,
  FileType,
  Sandbox,
  TimeoutError,
  type FilesystemEvent,
  type SandboxOpts,
} from "e2b";

// Without these variables the SDK would call E2B's own service.
const hasTestDomain = process.env.E2B_DOMAIN?.endsWith(".test");
for (const name of hasTestDomain ? [] : ["E2B_API_URL", "E2B_SANDBOX_URL"]) {
  const advice = `${name} must be a loopback URL; run: eval "$(berth env)"`;
  assert.match(process.env[name] ?? "", /^http:\/\/(127\.0\.0\.1|localhost):\d+\/?$/, advice);
}

const shared = await Sandbox.create({ timeoutMs: 600_000 });
after(() => shared.kill());

async function newSandbox(context: TestContext, options: SandboxOpts = {}): Promise<Sandbox> {
  const sandbox = await Sandbox.create(options);
  context.after(() => sandbox.kill());
  return sandbox;
}

test("the main job: upload a project, run its tests, download the result, kill", async (context) => {
  const sandbox = await newSandbox(context);
  await sandbox.files.write([
    { path: "project/double.py", data: "def double(n): return 2 * n\n" },
    {
      path: "project/test_double.py",
      data: [
        "import unittest, double",
        "class DoubleTest(unittest.TestCase):",
        "    def test_two(self): self.assertEqual(double.double(2), 4)",
      ].join("\n"),
    },
  ]);
  await sandbox.commands.run("python3 -m unittest 2> result.txt", { cwd: "project" });
  assert.match(await sandbox.files.read("project/result.txt"), /Ran 1 test.*OK/s);

  await sandbox.kill();
  assert.equal(await sandbox.isRunning(), false);
});

test("a failing command gives its output and status", async () => {
  await assert.rejects(shared.commands.run("echo out; echo é >&2; exit 3"), (error) => {
    assert.ok(error instanceof CommandExitError);
    assert.deepEqual([error.stdout, error.stderr, error.exitCode], ["out\n", "é\n", 3]);
    return true;
  });
});

test("a command is left, found again, given input and closed", async () => {
  const started = await shared.commands.run("cat", { background: true, stdin: true });
  await started.disconnect();
  assert.ok((await shared.commands.list()).some(({ pid }) => pid === started.pid));

  const attached = await shared.commands.connect(started.pid);
  await shared.commands.sendStdin(started.pid, "hello");
  await shared.commands.closeStdin(started.pid);
  assert.equal((await attached.wait()).stdout, "hello");
});

test("a command that runs out of time is an error", async () => {
  await assert.rejects(shared.commands.run("sleep 600", { timeoutMs: 1000 }), TimeoutError);
});

test("a terminal has the size that it was given", async () => {
  const screen: Uint8Array[] = [];
  const onData = (data: Uint8Array): void => void screen.push(data);
  const terminal = await shared.pty.create({ rows: 31, cols: 101, onData });
  await shared.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(Buffer.concat(screen).toString(), /31 101/);
});

test("bytes survive each form of transfer", async () => {
  for (const size of [0, 1 << 20]) {
    for (const options of [{}, { useOctetStream: true }, { gzip: true }]) {
      const content = new Uint8Array(randomBytes(size));
      const { path } = await shared.files.write(`é ${randomUUID()}`, content.buffer, options);
      assert.deepEqual(await shared.files.read(path, { format: "bytes", ...options }), content);
    }
  }
});

test("a watch streams changes with their entries", async () => {
  await shared.files.makeDir("watched");
  const event = await new Promise<FilesystemEvent>((resolve, reject) => {
    shared.files
      .watchDir("watched", resolve, { includeEntry: true })
      .then(() => shared.files.makeDir("watched/new"))
      .catch(reject);
  });
  assert.deepEqual([event.name, event.entry?.type], ["new", FileType.DIR]);
});

test("signed URLs upload and download with no other credential", async () => {
  const body = new FormData();
  body.set("file", new Blob(["signed"]));
  const upload = await fetch(await shared.uploadUrl("signed.txt"), { method: "POST", body });
  assert.equal(upload.status, 200);

  const download = await fetch(await shared.downloadUrl("signed.txt"));
  assert.equal(download.headers.get("content-security-policy"), "sandbox");
  assert.equal(await download.text(), "signed");
});

test("a sandbox is found by awkward metadata and connected to", async (context) => {
  const metadata = { "a b&c=d": `100% é+/${randomUUID()}` };
  const { sandboxId } = await newSandbox(context, { metadata, envs: { GREETING: "hi" } });
  const found = await Sandbox.list({ query: { metadata, state: ["running"] } }).nextItems();
  assert.deepEqual(
    found.map((info) => [info.sandboxId, info.metadata]),
    [[sandboxId, metadata]],
  );
  const connected = await Sandbox.connect(sandboxId);
  assert.equal((await connected.commands.run("echo $GREETING")).stdout, "hi\n");
});

test("bad requests name their cause", async () => {
  await assert.rejects(Sandbox.create({ apiKey: `e2b_${"0".repeat(40)}` }), AuthenticationError);
  await assert.rejects(Sandbox.create("no-such-template"), /no-such-template/);
  await assert.rejects(shared.setTimeout(-5000), /negative/);
  assert.equal(await Sandbox.kill("nonexistingsandbox"), false);
});

test("a waiting command ends with an error when its sandbox is killed", async (context) => {
  const sandbox = await newSandbox(context);
  const command = await sandbox.commands.run("sleep 600", { background: true, timeoutMs: 0 });
  await Promise.all([assert.rejects(command.wait(), /killed/), sandbox.kill()]);
});
