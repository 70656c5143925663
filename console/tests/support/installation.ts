/** Starts a `berth up` and a mock of the outside world for the whole run, and removes both. */

import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, openSync, readFileSync, writeFileSync } from "node:fs";
import { type Server, createServer } from "node:https";
import type { AddressInfo } from "node:net";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

/** The mock answers for these. */
export const API = "api.example.test";
export const OTHER = "cdn.example.test";

/** A machine's first start builds the `base` image. */
const START_WAIT_MS = 20 * 60_000;

export default async function start(): Promise<() => void> {
  const berth = resolve(process.env.BERTH_BIN ?? "../target/debug/berth");
  const scratch = mkdtempSync(join(tmpdir(), "berth-console-"));
  const [data, log, config] = [
    join(scratch, "data"),
    join(scratch, "log"),
    join(scratch, "config.toml"),
  ];
  const mock = await startMock(scratch);
  const { port } = mock.address() as AddressInfo;
  const hosts = [API, OTHER].map((host) => `"${host}:443" = "127.0.0.1:${port}"`);
  writeFileSync(
    config,
    ['[egress]\nextra_roots = ["mock.pem"]\n[egress.hosts]', ...hosts].join("\n"),
  );

  const output = openSync(log, "a");
  const up = asRoot(berth, "up", "--listen", "127.0.0.1:0", "--data-dir", data, "--config", config);
  const server = spawn(...up, { stdio: ["ignore", output, output] });
  const stop = (): void => {
    mock.close().closeAllConnections();
    execFileSync(...asRoot(berth, "down", "--data-dir", data));
    execFileSync(...asRoot("rm", "-rf", scratch));
  };
  const giveUp = Date.now() + START_WAIT_MS;
  let link;
  while (!(link = /http:\S+\/sign-in#\S+/.exec(readFileSync(log, "utf8"))?.[0])) {
    if (server.exitCode !== null || Date.now() > giveUp) {
      const printed = readFileSync(log, "utf8");
      stop();
      throw new Error(`berth up printed no sign-in link:\n${printed}`);
    }
    await sleep(100);
  }
  const exports = execFileSync(...asRoot(berth, "env", "--data-dir", data)).toString();
  for (const [, name = "", value] of exports.matchAll(/^export (\w+)=(.*)$/gm)) {
    process.env[name] = value;
  }
  process.env.BERTH_BIN = berth;
  process.env.PRINTED_LINK = link;
  return stop;
}

function asRoot(program: string, ...words: string[]): [string, string[]] {
  return process.getuid?.() === 0
    ? [program, words]
    : ["sudo", ["--preserve-env", program, ...words]];
}

async function startMock(folder: string): Promise<Server> {
  const [key, certificate] = [join(folder, "mock.key"), join(folder, "mock.pem")];
  const request = `req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mock
    -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:${API},DNS:${OTHER}`;
  execFileSync("openssl", [...request.split(/\s+/), "-keyout", key, "-out", certificate], {
    stdio: "pipe",
  });
  const tls = { key: readFileSync(key), cert: readFileSync(certificate) };
  const mock = createServer(tls, ({ method = "", url = "" }, response) => {
    response.end(`the mock got ${method} ${url}\n`);
  });
  await once(mock.listen(0, "127.0.0.1"), "listening");
  return mock;
}
